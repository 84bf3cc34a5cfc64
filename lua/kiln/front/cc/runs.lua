-- Runs a command of kiln-cc under the tracer, and decides whether and under which key its result
-- is stored.
local caches = require "kiln.store"
local core = require "kiln.base.core"
local invocations = require "kiln.front.cc.invocations"
local named_fields = require "kiln.base.named_fields"
local native = require "kiln.front.cc.native"
local plain = require "kiln.base.plain"
local secrets = require "kiln.front.cc.secrets"
local time_macros = require "kiln.engine.time_macros"

local M = {}

-- A configure script runs one command on many contents of one file, so all those entries have one
-- key. If they did not all fit, each would be evicted before its next turn. A lookup tries every
-- entry, so only quick commands, whose manifests are short, may have so many.
local QUICK_SECONDS = 1
local QUICK_ENTRIES_PER_KEY = 256

--- Finds make's jobserver, which is two descriptors or a named pipe. Its tokens change no result.
---@param makeflags? string
---@return integer[] descriptors
---@return string[] noise
local function jobserver(makeflags)
  local fifo, reader, writer = native.jobserver(makeflags)
  local pipe = core.real_path(fifo)
  return { reader, writer }, { pipe and (pipe:gsub("[*?[\\]", "\\%0")) }
end

--- Says how to run an invocation's command. KILN_DEPTH tells any kiln within it that it is traced.
---@param invocation kiln.Invocation
---@return kiln.RunSpec
function M.spec(invocation)
  local variables = invocation.variables
  local env = {}
  for _, variable in ipairs(invocation.env) do
    if not variable:find "^KILN_DEPTH=" then table.insert(env, variable) end
  end
  table.insert(env, "KILN_DEPTH=1")
  local free_descriptors, noise = jobserver(variables.MAKEFLAGS)
  return {
    argv = invocation.argv,
    env = env,
    folder = invocation.folder,
    temporary = (variables.TMPDIR or ""):match ".+" or "/tmp",
    search_path = variables.PATH,
    free_descriptors = free_descriptors,
    noise = noise,
    source_suffixes = time_macros.SOURCE_SUFFIXES,
    zone_paths = time_macros.zone_paths(env),
  }
end

---@param cache kiln.Cache
---@param spec kiln.RunSpec
---@return kiln.Run
function M.run(cache, spec)
  return native.run(cache.store, named_fields.encode(spec))
end

--- An entry is named after the first argument that is a file which the command read. That is its
--- source, or for a link its first object.
---@param invocation kiln.Invocation
---@param run kiln.Run
---@return string
function M.name_of(invocation, run)
  local argv = invocation.argv
  for i = 2, #argv do
    local path = argv[i]:find "^[^-]" and core.real_path(argv[i])
    if path and plain.contains(run.reads, path) then return argv[i]:match "[^/]*$" end
  end
  return argv[1]:match "[^/]*$"
end

--- Stores a run's result. Returns its record, or nil and why it is uncacheable.
---@param invocation kiln.Invocation
---@param cache kiln.Cache
---@param run kiln.Run
---@return string? record
---@return string? reason
function M.publish(invocation, cache, run)
  if run.uncacheable_reason then return nil, run.uncacheable_reason end
  local secret_reason = secrets.uncacheable_reason(invocation, run)
  if secret_reason then return nil, secret_reason end
  local review = invocations.plugin("review").review(invocation, run)
  if review.uncacheable_reason then return nil, review.uncacheable_reason end
  if run.has_listed_temporary and not review.lists_temporary_folder then
    return nil, "the command listed the temporary folder"
  end
  local level = "whole"
  if review.is_known then level = run.has_printed and "printing" or "quiet" end
  if run.seconds < QUICK_SECONDS then cache.store:allow_entries_per_key(QUICK_ENTRIES_PER_KEY) end
  local record, reason = run.native:publish(named_fields.encode {
    key = invocations.key(invocation, level),
    backend = invocations.BACKEND,
    name = M.name_of(invocation, run),
    ignores_old_outputs = review.ignores_old_outputs,
  })
  if record then caches.evict(cache.store) end
  return record, reason
end

return M
