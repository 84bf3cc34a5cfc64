-- Puts what this process uses in the folder that the setting `record` names.
local archives = require "kiln.bundle.archives"
local artifacts = require "kiln.engine.artifacts"
local caches = require "kiln.store"
local config = require "kiln.base.config"
local contents = require "kiln.bundle.contents"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local events = require "kiln.base.events"
local failures = require "kiln.engine.failures"
local files = require "kiln.base.files"
local identities = require "kiln.bundle.identities"
local needs = require "kiln.bundle.needs"
local plain = require "kiln.base.plain"
local records = require "kiln.bundle.records"
local scopes = require "kiln.base.scopes"
local sources = require "kiln.bundle.sources"

local M = {}

local latest = {} ---@type table<string, string> what was last put in each slot

--- Whether a slot holds something else, and so has to be written.
---@param slot table
---@param content any
---@return boolean
local function is_news(slot, content)
  local name, digest = plain.hash { config.values.record, slot }, plain.hash(content)
  local was = latest[name]
  latest[name] = digest
  return was ~= digest
end

---@param kind string
---@param keys string[]
---@param slot any
---@param record table
local function add_record(kind, keys, slot, record)
  record.slot, record.recorded, record.members = plain.hash(slot), core.time(), record.members or {}
  archives.add(config.values.record, kind, table.concat(keys, "-"), records.encode(record))
end

---@param members string[]
---@param label string
---@param bytes string
---@return string
local function add_file(members, label, bytes)
  members[#members + 1] = archives.add(config.values.record, "files", label, bytes)
  return members[#members]
end

---@param members string[]
---@param tree table[]
---@param folder string
---@param path string in that folder, or ""
local function add_tree(members, tree, folder, path)
  for _, name in ipairs(core.decode(assert(core.list(folder .. "/" .. path)))) do
    local node = { path = path .. name }
    local kind = core.kind(folder .. "/" .. node.path)
    tree[#tree + 1], node.is_program = node, kind == "program" or nil
    if kind == "folder" then
      add_tree(members, tree, folder, node.path .. "/")
    else
      node.member = add_file(members, name, assert(files.read(folder .. "/" .. node.path)))
    end
  end
end

---@param members string[]
---@param artifact kiln.Artifact
---@return kiln.SealedEntry
local function seal(members, artifact)
  if artifact:outputs()[1] then artifact:path() end -- This rebuilds what is damaged.
  local origin, tree, facts = artifacts.origin(artifact), {}, {}
  local entry = artifacts.entry(artifact)
  if entry.outputs ~= "" then add_tree(members, tree, entry.folder, "") end
  for i, set in
    ipairs(core.decode(origin.source.store:export_manifests(origin.source.record) or ""))
  do
    facts[i] = add_file(members, "facts", set)
  end
  return {
    key = entry.key,
    digest = entry.digest,
    log = entry.log,
    seconds = entry.seconds,
    outputs = core.decode(entry.outputs),
    tree = tree,
    record = origin.source.record,
    facts = facts,
  }
end

---@param asked kiln.Asked
---@param request kiln.Request as its plan left it
---@return table<string, any>
local function amendments_to(asked, request)
  local changed = {}
  for name, value in pairs(request) do
    local is_plain, digest = pcall(plain.hash, value)
    local is_kept = is_plain and name ~= "env" and not identities.is_ignored(asked.backend, name)
    if is_kept and digest ~= select(2, pcall(plain.hash, asked.request[name])) then
      changed[name] = value
    end
  end
  return changed
end

--- What loading could need of a request that a plan made: not its source, variables or artifacts.
---@param backend kiln.Backend
---@param request kiln.Request
---@return table
local function for_loading(backend, request)
  local kept = {}
  for name, value in pairs(request) do
    local kind = identities.type_of(backend, name)
    local is_content = name == "env" or name == "files" or kind == "text"
    if not is_content and (kind ~= "items" or pcall(plain.hash, value)) then kept[name] = value end
  end
  return kept
end

---@param backend kiln.Backend
---@param request kiln.Request
---@param artifact kiln.Artifact?
---@return kiln.Layers
local function layers_of(backend, request, artifact)
  local layers = { { backend = backend, request = request } }
  local inner = artifact and artifacts.origin(artifact).inner
  while inner and artifacts.origin(inner).backend.plan do
    local origin = artifacts.origin(inner)
    layers[#layers + 1], inner =
      { backend = origin.backend, request = origin.request }, origin.inner
  end
  return layers
end

--- Where those of a request's artifacts are that its result names by their paths.
---@param asked kiln.Asked
---@param artifact kiln.Artifact?
---@return table<string, string>
local function links_of(asked, artifact)
  local links = {}
  local bytes = artifact and next(asked.artifacts) and artifact:outputs()[1]
  bytes = artifact and bytes and files.read(artifact:path()) or ""
  for digest, other in pairs(asked.artifacts) do
    local path = other:outputs()[1] and other:path()
    links[digest] = path and bytes:find(path .. "\0", 1, true) and path or nil
  end
  return links
end

--- What came of a request.
---@class kiln.Outcome
---@field request kiln.Request as its plan left it
---@field artifact? kiln.Artifact
---@field refusal? kiln.Error
---@field stages kiln.Artifact[] what its plan built first

--- Where the cache has a failed job's entry, unless that was not kept.
---@param entry kiln.Entry
---@return kiln.Witness?
local function kept_refusal(entry)
  for _, cache in ipairs(caches.readable()) do
    for _, record in ipairs(core.decode(cache.store:records(entry.key))) do
      local is_same = cache.store:describe(record).variant == entry.variant
      if is_same then return { store = cache.store, record = record } end
    end
  end
  return nil
end

--- The entries behind an outcome; or nil for a refusal that may have been a passing one.
---@param outcome kiln.Outcome
---@return kiln.Witness[]?
local function witnesses_of(outcome)
  local list, failed = {}, failures.entries[outcome.refusal]
  if outcome.artifact then
    list[1] = artifacts.origin(outcome.artifact).source
  elseif failed then
    list[1] = kept_refusal(failed)
    if not list[1] then return nil end
  end
  for _, stage in ipairs(outcome.stages) do
    table.insert(list, artifacts.origin(stage).source)
  end
  return list
end

---@param asked kiln.Asked
---@param outcome kiln.Outcome
---@param seen kiln.PlanFiles
local function add_request(asked, outcome, seen)
  local backend, artifact, keys = asked.backend, outcome.artifact, identities.keys(asked)
  local layers = layers_of(backend, outcome.request, artifact)
  local record = { members = {}, entries = {}, handed = {}, needs = needs.of(layers, artifact) }
  local slot = { record.needs, asked.place }
  local witnesses = witnesses_of(outcome)
  if not witnesses then return end
  record.refusal = outcome.refusal and outcome.refusal.message
  local result = artifact and { artifact.digest, witnesses[1].record } or record.refusal
  if not is_news({ keys, slot }, result) then return end
  for i, each in ipairs(artifact and { artifact, unpack(outcome.stages) } or {}) do
    record.entries[i] = seal(record.members, each)
  end
  for i = 2, #layers do
    local inner = layers[i].backend
    record.handed[i - 1] = { backend = inner.name, request = for_loading(inner, layers[i].request) }
  end
  record.backend, record.name, record.place = backend.name, asked.request.name, asked.place
  record.parts, record.near = identities.parts(asked), identities.near(asked)
  record.roots = asked.roots
  record.amendments, record.links = amendments_to(asked, outcome.request), links_of(asked, artifact)
  for digest in pairs(record.links) do
    add_file(record.members, "linked", digest)
  end
  local used = sources.of(asked, witnesses, seen)
  record.sources = add_file(record.members, "sources", records.encode(used))
  add_record("requests", keys, slot, record)
end

--- The run goes on, and `kiln bundle record` is left word that its bundle is not whole.
---@param subject string
---@param ok boolean
---@param failure any
local function check(subject, ok, failure)
  if ok then return end
  errors.pass_interrupt(failure)
  local message = ("%s cannot be bundled: %s"):format(subject, failure)
  events.warn("%s", message)
  pcall(archives.add, config.values.record, "omissions", "text", message)
end

--- Makes a request, and records what came of it.
---@param asked kiln.Asked
---@param attempt fun(): kiln.Artifact?, any, kiln.Artifact[] gives a failure and the stages too
---@param request kiln.Request that it plans
---@return kiln.Artifact?
---@return any failure
function M.request(asked, attempt, request)
  local seen = { read = {}, absent = {} }
  local function on_read(path)
    seen.read[path] = contents.of_file(path)
  end
  local function on_absence(path)
    seen.absent[path] = true
  end
  -- Planning may change what the backend's functions capture, so their digest is taken first.
  if contents.backend_file(asked.backend) then contents.of_backend(asked.backend) end
  local artifact, failure, stages =
    scopes.with("on_read", on_read, scopes.with, "on_absence", on_absence, attempt)
  if artifact or errors.is_error(failure) and failure.kind == "compile" then
    local outcome = { request = request, artifact = artifact, refusal = failure, stages = stages }
    local subject = asked.request.name or ("a request to %s"):format(asked.backend.name)
    check(subject, pcall(add_request, asked, outcome, seen))
  end
  return artifact, failure
end

---@param key string
---@param variant { log: string, seconds: number, text: string }
function M.memo(key, variant)
  if not is_news({ key, variant.log }, variant.text) then return end
  variant = { key = key, log = variant.log, seconds = variant.seconds, text = variant.text }
  check("a memo", pcall(add_record, "memos", { core.hex(key) }, variant.log, variant))
end

---@param stored kiln.Winner
function M.winner(stored)
  local winner = {}
  for _, field in ipairs(records.WINNER_FIELDS) do
    winner[field] = stored[field]
  end
  if not is_news({ stored.key }, winner) then return end
  local key = plain.hash { stored.name, stored.problem }
  check(stored.name, pcall(add_record, "winners", { key }, stored.key, { winner = winner }))
end

return M
