-- Lets a cache miss of kiln-cc take the result that another checkout of the same files has built
-- (kiln.store.checkouts). The plugin names the checkout, and says how each output is moved. This
-- file rewrites the entry's effects accordingly, and checks that no other mention of the old
-- checkout is left. Only runs of known programs are shared, as any other could hide a path.
local caches = require "kiln.store"
local checkouts = require "kiln.store.checkouts"
local core = require "kiln.base.core"
local files = require "kiln.base.files"
local hits = require "kiln.front.cc.hits"
local invocations = require "kiln.front.cc.invocations"
local native = require "kiln.front.cc.native"
local runs = require "kiln.front.cc.runs"

local M = {}

local LEVELS = { "quiet", "printing" } ---@type kiln.KeyLevel[]
local FILE = "f"
local HOLE = "\0" -- It stands for the checkout in a portable key. No argument or variable has it.

--- An invocation's search for the results of other checkouts.
---@class kiln.CommandSearch
---@field invocation kiln.Invocation
---@field cache kiln.Cache gets the copy of an entry
---@field checkout kiln.CommandCheckout
---@field portable_keys string[] one for each of LEVELS
---@field fetched table<string, kiln.Pin> by key, for the builds that a remote cache has listed
---@field is_proven? boolean what the proof gave, once it has run
---@field is_interrupted? boolean whether the caller signalled the proof, which ends the command too

--- Copies an invocation without its checkout's folder. A PWD that names another folder than the
--- current one, as under `make -C`, is ignored by compilers, and so is left out.
---@param invocation kiln.Invocation
---@param folder string
---@return kiln.Invocation
local function without_folder(invocation, folder)
  local function cut(text)
    return table.concat(checkouts.split(text, folder), HOLE)
  end
  local argv, variables = {}, {}
  for i, word in ipairs(invocation.argv) do
    argv[i] = cut(word)
  end
  for name, value in pairs(invocation.variables) do
    variables[name] = cut(value)
  end
  variables.PATH = invocation.variables.PATH -- The programs that it finds are not moved.
  if core.real_path(invocation.variables.PWD or "") ~= invocation.folder or not variables.PWD then
    variables.PWD = cut(invocation.folder)
  end
  local cwd = cut(invocation.folder)
  return { argv = argv, folder = cwd, variables = variables, env = {}, keys = {} }
end

--- Returns the search for an invocation that has missed, if its result can be shared.
---@param invocation kiln.Invocation
---@param cache kiln.Cache
---@return kiln.CommandSearch?
function M.search(invocation, cache)
  local program = core.real_path(files.which(invocation.argv[1]) or "")
  if not program or invocation.folder == "/" then return nil end
  local _, _, output, errors = native.streams()
  local has_terminal = math.max(output, errors) >= 0
  local checkout = invocations.plugin("checkouts").of(invocation, program, has_terminal)
  if not checkout then return nil end
  local variables = {}
  for _, variable in ipairs(invocations.variables(invocation, "quiet")) do
    if not variable:find "^PWD=" then table.insert(variables, variable) end
  end
  local words = table.concat(invocation.argv, "\0") .. "\0" .. table.concat(variables, "\0") .. "\0"
  if not checkouts.is_usable(checkout.folder, words) then return nil end
  local portable = without_folder(invocation, checkout.folder)
  local keys = {}
  for i, level in ipairs(LEVELS) do
    keys[i] = core.digest("checkout", invocations.key(portable, level), checkout.salt)
  end
  return {
    invocation = invocation,
    cache = cache,
    checkout = checkout,
    portable_keys = keys,
    fetched = {},
  }
end

-- ---- Moving effects ----

--- Makes a function that rewrites the paths in a text. It gives nil if the text has the old base in
--- any other way, or if a tool might have quoted the new path.
---@param old string the old checkout
---@param base string its base (core/deps/checkout.h)
---@param new string
---@return fun(text: string): string?
local function text_mover(old, base, new)
  return function(text)
    local pieces = checkouts.split(text, old)
    if pieces[2] and (old .. new):find "[^%w/_.+-]" then return nil end
    for i, piece in ipairs(pieces) do
      local ending = piece:sub(-16):gsub("\27%[[%d;]*[mK]$", " ")
      if pieces[i + 1] and ending:find "[%w/_.+-]$" then return nil end
      if checkouts.split(piece, base)[2] then return nil end
    end
    return table.concat(pieces, new)
  end
end

--- Rewrites what a command printed. A path may have been read in two chunks, so they are joined.
---@param chunks table[] see core/cc/output.h
---@param move fun(text: string): string?
---@param is_wrapped? boolean whether another path could move the breaks in it
---@return table[]?
local function move_output(chunks, move, is_wrapped)
  local joined = {}
  for _, chunk in ipairs(chunks) do
    local last = joined[#joined]
    if last and last[1] == chunk[1] then
      last[2] = last[2] .. chunk[2]
    else
      table.insert(joined, chunk)
    end
  end
  if joined[3] then return nil end -- The other stream may have cut a path in two.
  for _, chunk in ipairs(joined) do
    local moved = move(chunk[2])
    if not moved or is_wrapped and moved ~= chunk[2] then return nil end
    chunk[2] = moved
  end
  return joined
end

--- Gives the effects (core/cc/effects.h) that a command would have had in this checkout, or nil.
---@param effects string
---@param checkout kiln.CommandCheckout
---@param old string the checkout that they are from
---@param base string its base
---@return string?
local function move_effects(effects, checkout, old, base)
  local status, chunks, changes = unpack(core.decode(effects))
  local move = text_mover(old, base, checkout.folder)
  for _, change in ipairs(changes) do
    local path, kind, _, content = unpack(change)
    local moved = kind ~= FILE and content or checkout.move_file(content, move)
    if not moved or path:find(base, 1, true) == 1 then return nil end
    if moved == content and checkouts.split(content, base)[2] then return nil end
    change[4] = moved
  end
  local output = move_output(chunks, move, checkout.wraps_messages)
  return output and core.encode { status, output, changes }
end

-- ---- Adopting ----

--- Names the note that an entry's result has been shown not to use its checkout's path.
---@param entry kiln.Entry
---@return string
local function proof_key(entry)
  return core.digest("proven", entry.key, entry.variant)
end

--- Says whether an entry is known not to use its checkout's path. It runs the plugin's proof, at
--- most once for each search, unless the store has a note that the proof has succeeded.
---@param search kiln.CommandSearch
---@param source kiln.Store
---@param entry kiln.Entry
---@return boolean
local function prove(search, source, entry)
  if not search.checkout.proof or source:get(proof_key(entry)) then return true end
  if search.is_proven == nil then
    local spec = runs.spec(search.invocation)
    spec.argv = search.checkout.proof
    spec.holds_output = true
    local run = runs.run(search.cache, spec)
    search.is_proven = run.has_succeeded
    search.is_interrupted = run.was_signalled
    if run.was_signalled then
      run.native:adopt_status()
    else
      run.native:discard()
    end
    search.cache.store:clear_snapshot() -- The proof may have seen an edit.
  end
  return search.is_proven
end

--- An entry of another checkout, whose dependencies are the same in this one.
---@class kiln.CommandCandidate
---@field source kiln.Store
---@field record string
---@field entry kiln.Entry
---@field folder string its checkout
---@field effects string as they would be in this checkout
---@field key string the invocation's key of the same level

--- Calls the store's `adopt` for a candidate, and passes on any further arguments.
---@param search kiln.CommandSearch
---@param candidate kiln.CommandCandidate
---@return kiln.Adoption
local function try(search, candidate, ...)
  local source, record, old = candidate.source, candidate.record, candidate.folder
  local search_path = search.invocation.variables.PATH
  return search.cache.store:adopt(source, record, old, search.checkout.folder, search_path, ...)
end

--- Rewrites a candidate's effects for this checkout, and says whether the candidate can serve,
--- subject to any proof.
---@param search kiln.CommandSearch
---@param candidate kiln.CommandCandidate
---@return boolean
local function prepare(search, candidate)
  local dry_run = try(search, candidate, nil, nil, nil, "")
  if dry_run.obstacle then return false end
  local blobs = require "kiln.store.blobs"
  local effects = blobs.read(candidate.source, candidate.record, candidate.entry)
  local ok, moved = pcall(move_effects, effects, search.checkout, candidate.folder, dry_run.base)
  candidate.effects = ok and moved or ""
  return candidate.effects ~= ""
end

--- Offers each candidate to a function until that accepts one, and returns that candidate.
---@param search kiln.CommandSearch
---@param accept fun(search: kiln.CommandSearch, candidate: kiln.CommandCandidate): boolean
---@return kiln.CommandCandidate?
local function find(search, accept)
  local function find_in(source, builds, key)
    for _, build in ipairs(builds) do
      local old_key, folder = unpack(build)
      for _, record in ipairs(old_key ~= key and core.decode(source:records(old_key)) or {}) do
        if search.is_proven == false then return nil end
        local entry = source:describe(record)
        local candidate = {
          source = source,
          record = record,
          entry = entry,
          folder = folder,
          effects = "",
          key = key,
        }
        if prepare(search, candidate) and accept(search, candidate) then return candidate end
      end
    end
    return nil
  end
  for i, portable_key in ipairs(search.portable_keys) do
    local key = invocations.key(search.invocation, LEVELS[i])
    for _, cache in ipairs(caches.readable()) do
      local found = find_in(cache.store, checkouts.local_builds(cache.store, portable_key), key)
        or find_in(cache.store, checkouts.remote_builds(cache.store, portable_key), key)
      if found then return found end
    end
  end
  return nil
end

--- Copies a candidate to the invocation's key and restores it, and says whether it could.
---@param search kiln.CommandSearch
---@param candidate kiln.CommandCandidate
---@return boolean
local function adopt(search, candidate)
  local cache, entry = search.cache, candidate.entry
  if not prove(search, candidate.source, entry) then return false end
  local pin = cache.store:pin(candidate.key)
  local copy = try(search, candidate, candidate.key, entry.name, "", candidate.effects)
  local is_remote = search.fetched[entry.key] ~= nil
  local is_restored = not copy.obstacle
    and hits.restore(search.invocation, cache, copy.record, is_remote)
  if is_restored then
    local proven = search.checkout.proof and proof_key(cache.store:describe(copy.record))
    if proven then cache.store:put(proven, "1") end
    require("kiln.front.cc.explain").remember(search.invocation, cache, copy.record)
    M.offer(search, copy.record)
    caches.evict(cache.store)
  end
  pin:release()
  return is_restored
end

--- Downloads those builds of other checkouts whose dependencies are the same in this one.
---@param search kiln.CommandSearch
---@param remote kiln.DirectRemote
function M.fetch(search, remote)
  local store = search.cache.store
  remote:import(search.portable_keys, "")
  local keys = {}
  for i, portable_key in ipairs(search.portable_keys) do
    for _, build in ipairs(checkouts.remote_builds(store, portable_key)) do
      local key = build[1]
      if key ~= invocations.key(search.invocation, LEVELS[i]) then
        table.insert(keys, key)
        if store:records(key) == "" then search.fetched[key] = store:pin(key) end
      end
    end
  end
  if keys[1] then remote:import(keys, search.invocation.variables.PATH, search.checkout.folder) end
end

--- Restores another checkout's result, and says whether the command is done. If the search has a
--- proof, which is a command to run, this must be called in the child of `native.start_proxy`.
---@param search kiln.CommandSearch
---@return boolean
function M.serve(search)
  return find(search, adopt) ~= nil or search.is_interrupted == true
end

--- Returns the checkout whose result would serve, provided that any proof succeeds.
---@param search kiln.CommandSearch
---@return string?
function M.would_serve(search)
  local candidate = find(search, function()
    return true
  end)
  return candidate and candidate.folder
end

--- Lets other checkouts find an entry of the search's invocation.
---@param search kiln.CommandSearch
---@param record string
---@param remote? kiln.DirectRemote
function M.offer(search, record, remote)
  local store = search.cache.store
  local entry = store:describe(record)
  for i, level in ipairs(LEVELS) do
    if entry.key == invocations.key(search.invocation, level) then
      checkouts.offer(store, search.portable_keys[i], entry, search.checkout.folder, remote)
    end
  end
end

return M
