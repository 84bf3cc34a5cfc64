-- kiln doctor: tries each thing that kiln depends on, and says what to do about any that fails.
-- Each check returns a detail to show and, unless all is well, a mark such as "warn". A check that
-- raises an error has failed.
local backends = require "kiln.engine.backends"
local caches = require "kiln.store"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local kiln = require "kiln"
local plain = require "kiln.base.plain"
local report = require "kiln.front.cli.report"
local sandbox = require "kiln.front.cli.sandbox"
local uncached = require "kiln.engine.uncached"

local M = {}

---@param command table
function M.declare(command)
  command:description "Check the settings, the cache, tracing, workers and each backend."
  command:argument("backends", "The backends to check; by default all."):args "*"
  report.declare(command)
end

---@return string detail
---@return string? mark
local function check_settings()
  config.values.describe()
  local complaints = config.misspelt_variables()
  if complaints[1] then return table.concat(complaints, "\n"), "warn" end
  return ("%d jobs, %s of memory"):format(kiln.config.jobs, report.size(kiln.config.memory))
end

---@return string detail
---@return string? mark
local function check_cache()
  local cache = caches.current()
  local has_fallen_back = not caches.shared_folder() and cache.folder ~= kiln.config.cache_dir
  if has_fallen_back or not cache.writable then
    return ("%s cannot be written; set KILN_CACHE_DIR"):format(kiln.config.cache_dir), "warn"
  end
  local records = core.decode(cache.store:records())
  local damaged = 0
  for _, record in ipairs(records) do
    if not cache.store:verify(record) then damaged = damaged + 1 end
  end
  local size = report.size((cache.store:totals()))
  local limit = report.size(kiln.config.max_size)
  local detail = ("%s: %d entries, %s of %s"):format(cache.folder, #records, size, limit)
  if caches.shared_folder() and (kiln.config.remote or "") == "" then
    local format = "%s; %s is shared with other machines or sandboxes, so it is the remote cache"
    detail = format:format(detail, kiln.config.cache_dir)
  end
  if damaged == 0 then return detail end
  return ("%s; %d were damaged, and will be built again"):format(detail, damaged), "warn"
end

--- Writes an expired lease to the remote cache, where it affects no build. This runs in a fork.
---@param settings table
---@return string[] warnings
local function try_writing(settings)
  local warnings = {}
  local connection = require("kiln.remote.connection").new(settings, function(warning)
    table.insert(warnings, warning)
  end)
  local leases = require("kiln.remote.leases").new(connection)
  connection:exchange { leases:write_operation("put", core.hash "doctor", nil, 0) }
  return warnings
end

--- A read alone proves little, since S3 answers a stranger just as it reports a missing object.
---@return string detail
---@return string? mark
local function check_remote()
  local remote = require "kiln.remote"
  if not remote.is_set() then return "none is set", "skip" end
  -- A remote that fails never fails a build, so its trouble shows only as a warning.
  local trouble
  local stop = kiln.on("warning", function(warning)
    trouble = warning.message
  end)
  remote.fetch(core.hash "doctor")
  stop()
  if trouble then return trouble, "FAIL" end
  local settings = assert(require("kiln.remote.settings").current())
  if settings.remote_read_only then return "it answers" end
  local direct = require "kiln.remote.direct"
  local warnings, failure = direct.call(caches.for_misses(), try_writing, settings)
  if not warnings then return tostring(failure), "FAIL" end
  if warnings[1] then return warnings[1], "warn" end
  return "it answers, and can be written"
end

--- A toolchain that is not installed is a warning; a plugin that does not load is a failure.
---@param name string
---@param is_traced boolean whether steps are traced, so that any backend's results can be cached
---@return string detail
---@return string? mark
local function check_backend(name, is_traced)
  local backend = backends.get(name)
  local ok, result = true, "loads"
  if backend.probe then
    ok, result = pcall(backend.probe)
  end
  if not ok then return tostring(result), "warn" end
  if is_traced then return tostring(result) end
  local detail, mark = sandbox.check_untraced(backend)
  return table.concat({ tostring(result), detail }, "\n"), mark
end

---@param arguments table
---@return integer
function M.run(arguments)
  local findings = {}
  local function check(subject, action, ...)
    local ok, detail, mark = pcall(action, ...)
    if not ok then mark = "FAIL" end
    findings[#findings + 1] = { subject = subject, detail = tostring(detail), mark = mark or "ok" }
  end
  check("settings", check_settings)
  -- Every other check reads the settings, and would repeat the same error.
  if findings[1].mark == "FAIL" then return report.findings(arguments, findings) end
  check("cache", check_cache)
  check("remote", check_remote)
  local names = arguments.backends[1] and arguments.backends or plain.sorted_keys(backends.names())
  local has_tried, failure = pcall(sandbox.in_temporary_cache, function(folder)
    -- If no step can run at all, the first check fails and says why.
    local has_run, can_watch = pcall(uncached.can_watch)
    local is_traced = not has_run or can_watch
    check("watching", sandbox.check_tracing, folder, is_traced)
    check("workers", sandbox.check_workers, folder, is_traced)
    for _, name in ipairs(names) do
      check("backend " .. name, check_backend, name, is_traced)
    end
  end)
  if not has_tried then check("watching", error, failure, 0) end
  return report.findings(arguments, findings)
end

return M
