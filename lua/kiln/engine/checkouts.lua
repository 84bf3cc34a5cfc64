-- Lets a cache miss take the result that another checkout of the same files has built.
--
-- A cache hit knows nothing of this file. On a miss, the plan is hashed again without the
-- checkout's folder, to find the builds of other checkouts (kiln.store.checkouts). An entry of one
-- of those is adopted (core/deps/adoption.h) if it is what this checkout would build.
local backends = require "kiln.engine.backends"
local caches = require "kiln.store"
local checkouts = require "kiln.store.checkouts"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"
local futures = require "kiln.async.futures"
local loop = require "kiln.async.loop"
local parts = require "kiln.engine.plan.parts"
local plans = require "kiln.engine.plan"
local summaries = require "kiln.engine.explain.summaries"
local uncached = require "kiln.engine.uncached"

local M = {}

local CHECKOUT_FIELDS = { folder = "string", proof = "table" }

-- These say why the entry of another checkout, whose folder is the first argument, does not serve.
local OBSTACLES = {
  differs = "the checkout %s has built it, but differs in %s",
  ["named by input"] = "the checkout %s has built it, but is named in %s",
  ["named by output"] = "the checkout %s has built it, but its path is in the result",
  unproven = "the checkout %s has built it, but its path may be in the result",
}

--- What a plan's `checkout` returns.
---@class kiln.Checkout
---@field folder string a folder whose path the steps use only to find files, or copy as it is
---@field proof? kiln.Step[]|kiln.Steps steps that succeed only if the folder is used in no other
---way

--- A job's search for the results of other checkouts.
---@class kiln.CheckoutSearch
---@field job kiln.Job
---@field cache kiln.Cache gets the copy of an entry
---@field folder string
---@field proof? kiln.Step[]|kiln.Steps
---@field portable_key string
---@field is_dry_run? boolean whether it only asks if an entry would serve
---@field is_proven? boolean what the proof gave, once it has run

--- Replaces each string that has a folder's path by the list of the pieces around that path.
---@param value any nested lists
---@param folder string
---@return any
local function without_folder(value, folder)
  if type(value) == "table" then
    local list = {}
    for i, item in ipairs(value) do
      list[i] = without_folder(item, folder)
    end
    return list
  end
  if type(value) ~= "string" then return value end
  local pieces = checkouts.split(value, folder)
  if not pieces[2] then return value end
  return { -1, pieces } -- No list in a plan begins with this number.
end

---@param job kiln.Job
---@param folder string
---@return string
local function portable_key(job, folder)
  local keyed = core.decode(job.encoded)
  keyed[1] = core.decode(job.steps.encoded)
  return core.digest("checkout", without_folder({ job.files, keyed }, folder))
end

--- Asks a job's plan for its checkout, and sets the job's `checkout` for the recorder.
---@param job kiln.Job
---@param cache kiln.Cache
---@return kiln.CheckoutSearch?
local function start_search(job, cache)
  local checkout = job.plan.checkout(job.plan)
  if not checkout then return nil end
  parts.check_fields("a checkout", checkout, CHECKOUT_FIELDS)
  if not checkout.folder then errors.raise("plugin", "a checkout needs a folder") end
  local folder = files.absolute(checkout.folder, job.request.cwd):gsub("/+$", "")
  if not checkouts.is_usable(folder, job.encoded) then return nil end
  job.checkout = folder
  local key = portable_key(job, folder)
  return { job = job, cache = cache, folder = folder, proof = checkout.proof, portable_key = key }
end

--- Returns the search for a job that has missed, if its plan has a checkout that can be shared.
---@param job kiln.Job
---@param cache kiln.Cache
---@return kiln.CheckoutSearch?
function M.search(job, cache)
  if not (job.keep and job.plan.checkout) then return nil end
  return (backends.call(job.backend, start_search, job, cache))
end

local cleared_at = setmetatable({}, { __mode = "k" }) ---@type table<kiln.Store, number>

--- Clears a store's snapshot of the files, unless another task has done so since this call began.
--- The task waits for the rest of its batch, so that they share one snapshot.
---@param store kiln.Store
local function refresh_snapshot(store)
  local called_at = core.now()
  local idle = futures.new()
  loop.when_idle(function()
    futures.settle(idle, true, nil)
  end)
  idle:wait()
  if (cleared_at[store] or 0) > called_at then return end
  cleared_at[store] = core.now()
  store:clear_snapshot()
end

--- Runs a search's proof on the plan's files.
---@param search kiln.CheckoutSearch
---@return boolean has_succeeded
local function run_proof(search)
  local job = search.job
  local plan = { files = job.plan.files, steps = search.proof, outputs = {}, env = job.plan.env }
  local proof = backends.call(job.backend, plans.prepare, plan, job.backend, job.request)
  return uncached.run(proof).status == "built"
end

--- Tries one entry of another checkout.
---@param search kiln.CheckoutSearch
---@param source kiln.Store
---@param record string
---@param old_folder string
---@return kiln.Adoption
local function try_entry(search, source, record, old_folder)
  local job, store = search.job, search.cache.store
  local function adopt(...)
    return store:adopt(source, record, old_folder, search.folder, job.environment.path, ...)
  end
  local needs_proof = search.proof and not search.is_proven
  if needs_proof or search.is_dry_run then
    local adoption = adopt()
    if needs_proof and not adoption.obstacle then
      search.is_proven = run_proof(search)
      if not search.is_proven then adoption.obstacle = "unproven" end
    end
    if adoption.obstacle or search.is_dry_run then return adoption end
    refresh_snapshot(store) -- The proof may have seen an edit.
  end
  return adopt(job.key, job.request.name or "", summaries.summary(job) .. job.steps.encoded)
end

--- Tries the entries that a store has under the key of another checkout.
---@param search kiln.CheckoutSearch
---@param source kiln.Store
---@param key string
---@param old_folder string
---@return string? record the copy's
local function try_key(search, source, key, old_folder)
  refresh_snapshot(search.cache.store)
  for _, record in ipairs(core.decode(source:records(key))) do
    if search.is_proven == false then return nil end
    local adoption = try_entry(search, source, record, old_folder)
    if not adoption.obstacle then return adoption.record end
    local format = OBSTACLES[adoption.obstacle]
    if format and not search.job.unshared then
      search.job.unshared = format:format(old_folder, adoption.culprit)
    end
  end
  return nil
end

--- Adopts the result of another checkout from this machine's caches.
---@param search kiln.CheckoutSearch
---@return string? record the copy's, which is "" in a dry run
local function find(search)
  for _, cache in ipairs(caches.readable()) do
    for _, build in ipairs(checkouts.local_builds(cache.store, search.portable_key)) do
      local key, folder = unpack(build)
      local record = key ~= search.job.key and try_key(search, cache.store, key, folder)
      if record then return record end
    end
  end
  return nil
end

--- Adopts the result of another checkout from a remote cache.
---@param search kiln.CheckoutSearch
---@param remote kiln.Remote
---@return string? record the copy's
local function fetch(search, remote)
  local store = search.cache.store
  remote:fetch(search.portable_key, "", false):wait()
  for _, build in ipairs(checkouts.remote_builds(store, search.portable_key)) do
    local key, folder = unpack(build)
    if key ~= search.job.key then
      local pin = store:pin(key)
      remote:fetch(key, search.job.environment.path, false, search.folder):wait()
      local record = try_key(search, store, key, folder)
      pin:release()
      if record then return record end
    end
  end
  return nil
end

--- Copies the result of another checkout to the job's key, which the caller has pinned.
---@param search kiln.CheckoutSearch
---@param remote kiln.Remote|false
---@return kiln.Reply?
function M.adopt(search, remote)
  local record = find(search)
  local outcome = record and "cached" or "remote"
  if remote and not record then
    -- The job's own key comes first, so that a plain remote hit takes no more exchanges.
    local job = search.job
    local reply = remote:fetch(job.key, job.environment.path, caches.takes_declared()):wait()
    if reply.record ~= "" then return reply end
    record = fetch(search, remote)
  end
  if not record then return nil end
  caches.evict(search.cache.store)
  return { record = record, outcome = outcome }
end

--- Says whether a job would adopt an entry of this machine's caches.
---@param job kiln.Job
---@return boolean
function M.would_adopt(job)
  local search = M.search(job, caches.current())
  if not search then return false end
  search.is_dry_run = true
  return find(search) ~= nil
end

--- Lists the job's key under its portable key, if the job has left an entry that others may adopt.
---@param search kiln.CheckoutSearch
---@param reply kiln.Reply
---@param remote kiln.Remote|false
function M.offer(search, reply, remote)
  if reply.outcome == "cached" then return end
  local store = search.cache.store
  local sharing_remote = reply.outcome == "compiled" and remote
  checkouts.offer(
    store,
    search.portable_key,
    store:describe(reply.record),
    search.folder,
    sharing_remote
  )
end

return M
