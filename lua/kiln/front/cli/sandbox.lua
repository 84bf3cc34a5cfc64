-- The checks of kiln doctor that find out what a sandbox allows. They run real steps and a real
-- warm worker, edit those steps' inputs, and see what the cache then serves. Each returns a detail
-- and a mark, as doctor.lua describes.
local conformance = require "kiln.front.cli.conformance"
local core = require "kiln.base.core"
local files = require "kiln.base.files"
local kiln = require "kiln"

local M = {}

-- This script prints the first of the files `early` and `late` in a folder, as a compiler would
-- take the first header that it finds. As a warm worker, it reads the file when it starts. As a
-- step, it also times the opening of a file.
local SCRIPT = [[
local folder, is_worker = arg[1], arg[2]
local early = io.open(folder .. "/early")
local text = (early or io.open(folder .. "/late")):read "*a"
local function report(...)
  local name = os.getenv "KILN_WORKER_REPORT"
  if not name then return end
  local file = io.open(os.getenv "HOME" .. "/" .. name, "w")
  file:write(table.concat({ ... }, "\0"), "\0")
  file:close()
end
if is_worker then
  report(early and "found" or "missing", folder .. "/early", "found", folder .. "/late", "end")
  require("kiln").serve(function()
    io.write(text)
    report "end"
  end)
end
io.write(text)
local now, OPENS = require("kiln.base.core").now, 200
local start = now()
for _ = 1, OPENS do
  io.open(arg[0]):close()
end
io.stderr:write((now() - start) / OPENS)]]

-- This script tries one system call. It has a process to itself, since a refusal may kill.
local TRY_CALL = 'io.write(require("kiln.base.core").refusal(arg[1]) or "")'

local YAMA_NEEDS_PRIVILEGE = 2 -- From this ptrace_scope, a process may not trace its own children.

--- Tries some system calls.
---@param folder string a temporary folder
---@param ... string their names
---@return string[] refusals a clause for each call that is refused
local function refusals_of(folder, ...)
  local script = folder .. "/call.lua"
  files.write(script, TRY_CALL)
  local refusals = {}
  for _, name in ipairs { ... } do
    local ran = kiln.run { kiln.program, "run", script, name }
    local cause = ran.status == 0 and ran.stdout or "it ends the process"
    if cause ~= "" then table.insert(refusals, ("%s is refused (%s)"):format(name, cause)) end
  end
  return refusals
end

--- Says why steps cannot be traced, and what to do about it.
---@param folder string a temporary folder
---@return string
local function why_untraceable(folder)
  local status = files.read "/proc/self/status"
  if not status then return "/proc is not mounted" end
  local refusals = refusals_of(folder, "ptrace", "seccomp")
  if refusals[1] then
    return table.concat(refusals, ", and ") .. "; allow that in the sandbox's profile"
  end
  if status:find "\nTracerPid:%s*[1-9]" then return "this process has a tracer already" end
  local scope = tonumber(files.read "/proc/sys/kernel/yama/ptrace_scope" or "") or 0
  if scope >= YAMA_NEEDS_PRIVILEGE then
    return ("Yama's ptrace_scope is %d; set it to 1"):format(scope)
  end
  return "ptrace does not work; see the sandbox's profile and any security module"
end

--- Builds a request while its inputs change, and raises an error at any wrong result.
---@param folder string holds the script's inputs
---@param request table for the backend command
---@return kiln.Artifact first what the first build gave
local function build_through_edits(folder, request)
  local function build(expected)
    local artifact = kiln.build("command", request)
    if artifact:read() == expected then return artifact end
    kiln.fail("system", "an edit went unnoticed, so results may be stale: set cache = false")
  end
  os.remove(folder .. "/early")
  files.write(folder .. "/late", "1")
  local first = build "1"
  if not first.not_kept and build("1").outcome ~= "cached" then
    kiln.fail("system", "a result was built again, although nothing had changed")
  end
  files.write(folder .. "/late", "2")
  build "2"
  files.write(folder .. "/early", "3")
  build "3"
  return first
end

---@param folder string a temporary folder
---@return string[] command
local function script_in(folder)
  files.write(folder .. "/step.lua", SCRIPT)
  return { kiln.program, "run", folder .. "/step.lua", folder }
end

--- Says whether steps are traced here, and what that costs.
---@param folder string a temporary folder
---@param is_traced boolean
---@return string detail
---@return string? mark
function M.check_tracing(folder, is_traced)
  local step = { script_in(folder), stdout = "text" }
  local artifact = build_through_edits(folder, { steps = { step }, outputs = { "text" } })
  if not is_traced then
    local cause = kiln.config.watch and why_untraceable(folder) or "the setting watch is false"
    local effect = "Hits are slower, kiln-cc stores nothing, and each backend is tried below."
    return ("steps are not traced: %s\n%s"):format(cause, effect), "warn"
  end
  if artifact.not_kept then return "a traced step is not cached: " .. artifact.not_kept, "warn" end
  local format = "steps are traced with ptrace, and take %.0f microseconds to open a file"
  local lines = { format:format(1e6 * (tonumber(artifact.log) or 0)) }
  for _, refusal in ipairs(refusals_of(folder, "process_vm_readv", "pidfd_open")) do
    table.insert(lines, refusal .. ", so kiln uses /proc, which is a little slower")
  end
  return table.concat(lines, "\n")
end

--- Says whether warm workers run here, and whether their results are cached.
---@param folder string a temporary folder
---@param is_traced boolean
---@return string detail
---@return string? mark
function M.check_workers(folder, is_traced)
  local artifact = build_through_edits(folder, {
    worker = { script_in(folder), "worker" },
    steps = { { warm = true, stdout = "text" } },
    outputs = { "text" },
  })
  if artifact.not_kept then return "they run, but are not cached: " .. artifact.not_kept, "warn" end
  if is_traced then return "they run, and are traced" end
  return "they run, and those that report their inputs are cached; preloads are skipped", "warn"
end

--- Builds a backend's example, to see whether it is cached although steps are not traced.
---@param backend kiln.Backend
---@return string? detail nil if the backend has no example
---@return string? mark
function M.check_untraced(backend)
  local example = conformance.examples_of(backend).good
  if not example then return nil end
  local artifact, failure = kiln.submit(backend.name, example):try()
  if not artifact then return "its example fails: " .. tostring(failure):match "[^\n]*", "warn" end
  if artifact.not_kept then return "its example is not cached: " .. artifact.not_kept, "warn" end
  return "its example is cached without tracing"
end

--- Calls `action` with a temporary folder, and with a cache of its own in there. Warnings are not
--- shown meanwhile, since the checks give them as findings.
---@param action fun(folder: string)
function M.in_temporary_cache(action)
  local temporary = files.absolute(os.getenv "TMPDIR" or "/tmp")
  local folder, reason = core.temporary_folder(temporary .. "/kiln-doctor-")
  folder = folder or core.temporary_folder(kiln.config.cache_dir .. "/doctor-")
  if not folder then kiln.fail("system", "cannot make a folder in %s: %s", temporary, reason) end
  ---@cast folder string
  local stop = kiln.on("warning", function() end)
  local settings = { cache_dir = folder .. "/cache", cache = true, compile = "auto", remote = "" }
  local ok, failure = pcall(kiln.config.patch, settings, action, folder)
  stop()
  core.remove(folder)
  if not ok then error(failure, 0) end
end

return M
