-- Records the requests, memos and winners that this process uses, whether they hit or were built.
-- Each becomes members in the folder that the setting `record` names. `kiln bundle record` sets
-- that for every process of a command, and afterwards packs the folder into a bundle.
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

local CONTENT_OPTIONS = { env = true, files = true, headers = true, made_from = true }

--- What came of a request.
---@class kiln.RequestOutcome
---@field request kiln.Request as planning left it
---@field artifact? kiln.Artifact
---@field failure? kiln.Error a compile error, if there is no artifact
---@field stages kiln.Artifact[] the artifacts that its plan asked for

local last_recorded = {} ---@type table<string, string> a digest of the content, by slot

--- Remembers what is in a slot, so that a request that is made again and again is written once.
---@param slot table
---@param content any
---@return boolean has_changed whether the slot held something else, or nothing
local function update_slot(slot, content)
  local id = plain.hash { config.values.record, slot }
  local previous = last_recorded[id]
  last_recorded[id] = plain.hash(content)
  return last_recorded[id] ~= previous
end

---@param kind string
---@param keys string[]
---@param slot any plain data that tells this record from others with the same keys
---@param record table
local function add_record(kind, keys, slot, record)
  record.slot = plain.hash(slot)
  record.recorded = core.time()
  record.members = record.members or {}
  archives.add(config.values.record, kind, table.concat(keys, "-"), records.encode(record))
end

---@param members string[] those of the record that needs the file; this gets the new member
---@param label string
---@param bytes string
---@return string member
local function add_file(members, label, bytes)
  local member = archives.add(config.values.record, "files", label, bytes)
  table.insert(members, member)
  return member
end

--- Adds all that is in one folder of an entry's outputs.
---@param members string[]
---@param tree table[] gets a node for each file and folder
---@param root string the entry's folder
---@param prefix string "", or a path inside that folder with a slash at its end
local function add_tree(members, tree, root, prefix)
  for _, name in ipairs(core.decode(assert(core.list(root .. "/" .. prefix)))) do
    local path = prefix .. name
    local kind = core.kind(root .. "/" .. path)
    local node = { path = path, is_program = kind == "program" or nil }
    table.insert(tree, node)
    if kind == "folder" then
      add_tree(members, tree, root, path .. "/")
    else
      node.member = add_file(members, name, assert(files.read(root .. "/" .. path)))
    end
  end
end

--- No bundle is served during a recording, so every artifact comes from a store.
---@param artifact kiln.Artifact
---@return kiln.StoredOutputs
local function stored_entry_of(artifact)
  return artifacts.origin(artifact).source --[[@as kiln.StoredOutputs]]
end

--- Adds an artifact's outputs and manifests.
---@param members string[]
---@param artifact kiln.Artifact
---@return kiln.BundledEntry
local function add_entry(members, artifact)
  if artifact:outputs()[1] then artifact:path() end -- This rebuilds damaged outputs.
  local stored = stored_entry_of(artifact)
  local entry = artifacts.entry(artifact)
  local tree = {}
  if entry.outputs ~= "" then add_tree(members, tree, entry.folder, "") end
  local manifests = {}
  for i, manifest in ipairs(core.decode(stored.store:export_manifests(stored.record) or "")) do
    manifests[i] = add_file(members, "facts", manifest)
  end
  return {
    key = entry.key,
    digest = entry.digest,
    log = entry.log,
    seconds = entry.seconds,
    outputs = core.decode(entry.outputs),
    tree = tree,
    record = stored.record,
    facts = manifests,
  }
end

---@param value any
---@return string? digest nil if the value is not plain data
local function plain_digest(value)
  local ok, digest = pcall(plain.hash, value)
  return ok and digest or nil
end

--- Returns the options that planning changed in a request. A served request is not planned, so it
--- is given these, in case the backend's `load` reads them.
---@param captured kiln.CapturedRequest
---@param planned kiln.Request
---@return table<string, any>
local function request_edits(captured, planned)
  local edits = {}
  for name, value in pairs(planned) do
    local digest = plain_digest(value)
    local may_keep = digest and name ~= "env" and not identities.is_ignored(captured.backend, name)
    if may_keep and digest ~= plain_digest(captured.request[name]) then edits[name] = value end
  end
  return edits
end

--- Keeps what `load` could need of a request that was handed to another backend. Its source, its
--- variables and its artifacts are left out.
---@param backend kiln.Backend
---@param request kiln.Request
---@return table
local function options_for_loading(backend, request)
  local kept = {}
  for name, value in pairs(request) do
    local kind = identities.type_of(backend, name)
    local is_content = CONTENT_OPTIONS[name] or kind == "text"
    local holds_artifacts = kind == "items" and not plain_digest(value)
    if not (is_content or holds_artifacts) then kept[name] = value end
  end
  return kept
end

---@param backend kiln.Backend
---@param request kiln.Request
---@param artifact kiln.Artifact?
---@return kiln.RequestChain
local function chain_of(backend, request, artifact)
  local chain = { { backend = backend, request = request } }
  local inner = artifact and artifacts.origin(artifact).inner
  while inner and artifacts.origin(inner).backend.plan do
    local origin = artifacts.origin(inner)
    table.insert(chain, { backend = origin.backend, request = origin.request })
    inner = origin.inner
  end
  return chain
end

--- Finds the artifacts in a request that its result is linked to, which it names by their paths.
---@param captured kiln.CapturedRequest
---@param artifact kiln.Artifact?
---@return table<string, string> paths by the digest of each artifact
local function find_links(captured, artifact)
  local links = {}
  if not (artifact and next(captured.artifacts) and artifact:outputs()[1]) then return links end
  local bytes = files.read(artifact:path()) or ""
  for digest, other in pairs(captured.artifacts) do
    local path = other:outputs()[1] and other:path()
    if path and bytes:find(path .. "\0", 1, true) then links[digest] = path end
  end
  return links
end

--- Finds the cached failure that a failed job left, if it was kept.
---@param entry kiln.Entry
---@return kiln.StoredEntry?
local function find_cached_failure(entry)
  for _, cache in ipairs(caches.readable()) do
    local record = caches.find_variant(cache.store, entry.key, entry.variant)
    if record then return { store = cache.store, record = record } end
  end
  return nil
end

--- Lists the cache entries behind an outcome: its own, and then those of its stages.
---@param outcome kiln.RequestOutcome
---@return kiln.StoredEntry[]? entries nil for a failure that the cache did not keep, since that may
---have been transient
local function stored_entries_of(outcome)
  local list = {}
  local failed_entry = failures.entries[outcome.failure]
  if outcome.artifact then
    list[1] = stored_entry_of(outcome.artifact)
  elseif failed_entry then
    list[1] = find_cached_failure(failed_entry)
    if not list[1] then return nil end
  end
  for _, stage in ipairs(outcome.stages) do
    table.insert(list, stored_entry_of(stage))
  end
  return list
end

--- Adds the entries of an outcome that has an artifact: the artifact's, and then its stages'.
---@param members string[]
---@param outcome kiln.RequestOutcome
---@return kiln.BundledEntry[]
local function add_entries(members, outcome)
  if not outcome.artifact then return {} end
  local entries = { add_entry(members, outcome.artifact) }
  for _, stage in ipairs(outcome.stages) do
    table.insert(entries, add_entry(members, stage))
  end
  return entries
end

---@param chain kiln.RequestChain
---@return { backend: string, request: table }[] handed all but the chain's first request
local function handed_requests(chain)
  local handed = {}
  for i = 2, #chain do
    local backend = chain[i].backend
    local request = options_for_loading(backend, chain[i].request)
    table.insert(handed, { backend = backend.name, request = request })
  end
  return handed
end

---@param captured kiln.CapturedRequest
---@param outcome kiln.RequestOutcome
---@param plan_files kiln.PlanFiles
local function add_request(captured, outcome, plan_files)
  local artifact = outcome.artifact
  local keys = identities.keys(captured)
  local chain = chain_of(captured.backend, outcome.request, artifact)
  local machine_needs = needs.of(chain, artifact)
  local slot = { machine_needs, captured.place }
  local stored = stored_entries_of(outcome)
  if not stored then return end
  local message = outcome.failure and outcome.failure.message
  local result = artifact and { artifact.digest, stored[1].record } or message
  local has_changed = update_slot({ keys, slot }, result)
  if not has_changed then return end

  local members = {}
  local record = {
    backend = captured.backend.name,
    name = captured.request.name,
    parts = identities.parts(captured),
    place = captured.place,
    near = identities.relative_place(captured),
    roots = captured.roots,
    needs = machine_needs,
    amendments = request_edits(captured, outcome.request),
    handed = handed_requests(chain),
    refusal = message,
    members = members,
  }
  record.entries = add_entries(members, outcome)
  record.links = find_links(captured, artifact)
  for digest in pairs(record.links) do
    add_file(members, "linked", digest) -- This marks the other artifact, for outputs.lua.
  end
  local used = sources.of(captured, stored, plan_files)
  record.sources = add_file(members, "sources", records.encode(used))
  add_record("requests", keys, slot, record)
end

--- Calls a function that records something. If it fails, the program carries on with a warning, and
--- a member of the kind "omissions" tells `kiln bundle record` that its bundle is incomplete.
---@param subject string what is being recorded
---@param add function
local function try_to_record(subject, add, ...)
  local ok, failure = pcall(add, ...)
  if ok then return end
  errors.pass_interrupt(failure)
  local message = ("%s cannot be bundled: %s"):format(subject, failure)
  events.warn("%s", message)
  pcall(archives.add, config.values.record, "omissions", "text", message)
end

--- Makes a request, and records its artifact or its compile error.
---@param captured kiln.CapturedRequest
---@param attempt fun(): kiln.Artifact?, any, kiln.Artifact[] builds the request, and returns its
---artifact, its failure and its stages
---@param request kiln.Request the table that `attempt` plans, and so may change
---@return kiln.Artifact?
---@return any failure
function M.request(captured, attempt, request)
  local backend = captured.backend
  local plan_files = { read = {}, absent = {} }
  local function on_read(path)
    plan_files.read[path] = contents.of_file(path)
  end
  local function on_absence(path)
    plan_files.absent[path] = true
  end
  -- Planning may change what the backend's functions capture, so their digest is taken first.
  if contents.backend_file(backend) then contents.of_backend(backend) end
  local artifact, failure, stages =
    scopes.with("on_read", on_read, scopes.with, "on_absence", on_absence, attempt)
  if artifact or (errors.is_error(failure) and failure.kind == "compile") then
    local outcome = { request = request, artifact = artifact, failure = failure, stages = stages }
    local subject = captured.request.name or ("a request to %s"):format(backend.name)
    try_to_record(subject, add_request, captured, outcome, plan_files)
  end
  return artifact, failure
end

--- Records one variant of a memo.
---@param key string the memo's 16-byte key
---@param variant { log: string, seconds: number, text: string } its encoded guard, how long it took
---to compute, and its encoded value
function M.memo(key, variant)
  local has_changed = update_slot({ key, variant.log }, variant.text)
  if not has_changed then return end
  local record = { key = key, log = variant.log, seconds = variant.seconds, text = variant.text }
  try_to_record("a memo", add_record, "memos", { core.hex(key) }, variant.log, record)
end

--- Records a winner of autotuning, with the fields that an exported winner has.
---@param stored kiln.Winner
function M.winner(stored)
  local winner = {}
  for _, field in ipairs(records.WINNER_FIELDS) do
    winner[field] = stored[field]
  end
  local has_changed = update_slot({ stored.key }, winner)
  if not has_changed then return end
  local key = plain.hash { stored.name, stored.problem }
  try_to_record(stored.name, add_record, "winners", { key }, stored.key, { winner = winner })
end

return M
