-- The conformance suite that `kiln plugin check` runs. It builds a backend's examples in temporary
-- caches, and looks for the mistakes that would otherwise show only as needless cache misses or as
-- unhelpful errors.
local backends = require "kiln.engine.backends"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"
local kiln = require "kiln"
local plain = require "kiln.base.plain"
local requests = require "kiln.front.cli.requests"

local M = {}

local OTHER_PROCESSES = 4
local NONSENSE = "?! this (is not ] source }\n"

-- This script repeats a request in a new process, where `pairs` visits keys in another order.
local ASK_AGAIN = [[
local core, plain = require "kiln.base.core", require "kiln.base.plain"
local name, request = unpack(plain.restore(core.decode(io.read "*a")[1]))
local artifact = require("kiln").build(name, request)
io.write(artifact.key, " ", artifact.outcome)]]

--- What the checks of one backend share.
---@class kiln.Conformance
---@field name string the backend's name
---@field folder string a temporary folder
---@field good table a request that must build
---@field bad table? a request that must fail to compile
---@field artifact kiln.Artifact what the first check built

---@param condition any
---@param format string
local function expect(condition, format, ...)
  if not condition then errors.raise("plugin", format, ...) end
end

---@type { subject: string, action: function }[]
local CHECKS = {}

--- Adds a check. Its action raises an error if the check fails. Otherwise the action returns a
--- detail to show, or else nil and the reason why the check was skipped.
---@param subject string
---@param action fun(trial: kiln.Conformance): string?, string?
local function check(subject, action)
  CHECKS[#CHECKS + 1] = { subject = subject, action = action }
end

check("builds", function(trial)
  trial.artifact = kiln.build(trial.name, trial.good)
  return table.concat(trial.artifact:outputs(), ", ")
end)

check("hits on repeat", function(trial)
  local again = kiln.build(trial.name, trial.good)
  expect(again.outcome == "cached", "it was built again: %s", table.concat(again:explain(), "; "))
  return ""
end)

check("has stable keys", function(trial)
  local script = trial.folder .. "/again.lua"
  files.write(script, ASK_AGAIN)
  for _ = 1, OTHER_PROCESSES do
    local ran = kiln.run {
      { kiln.program, "run", script },
      stdin = core.encode { plain.canonical { trial.name, trial.good } },
      env = {
        KILN_CACHE_DIR = kiln.config.cache_dir,
        KILN_PLUGIN_PATH = table.concat(kiln.config.plugin_path, ":"),
        KILN_COMPILE = "never",
      },
    }
    expect(ran.stdout == trial.artifact.key .. " cached", "another process missed:\n%s", ran.stderr)
  end
  return ""
end)

---@param path string
---@param text string
---@return string? file a file at or below `path` that contains the text
local function find_text(path, text)
  for _, name in ipairs(files.list(path)) do
    local found = find_text(path .. "/" .. name, text)
    if found then return found end
  end
  return (files.read(path) or ""):find(text, 1, true) and path or nil
end

check("leaks no paths", function(trial)
  for _, name in ipairs(trial.artifact:outputs()) do
    local leaking = find_text(trial.artifact:path(name), trial.folder)
    expect(not leaking, "%s holds a scratch or cache path", name)
  end
  local elsewhere =
    kiln.config.patch({ cache_dir = trial.folder .. "/other" }, kiln.build, trial.name, trial.good)
  expect(elsewhere.key == trial.artifact.key, "its key differs in another cache")
  if elsewhere.digest == trial.artifact.digest then return "" end
  return "but its outputs differ from build to build"
end)

check("loads", function(trial)
  if not backends.get(trial.name).load then return nil, "it has no load" end
  expect(trial.artifact:load() ~= nil, "load returned nothing")
  return ""
end)

check("surfaces errors", function(trial)
  if not trial.bad then return nil, "give examples.bad, or --bad" end
  for _ = 1, 2 do -- The second time, the failure comes from the cache.
    local artifact, failure = kiln.submit(trial.name, trial.bad):try()
    expect(not artifact, "the bad example was built")
    expect(failure and failure.kind == "compile", "the error is not of kind compile: %s", failure)
    expect(failure and failure.log ~= "", "the toolchain's message is missing")
  end
  return ""
end)

--- Chooses the requests to check with. If a backend takes `source` and has no examples, the good
--- request has an empty source and the bad request has nonsense.
---@param arguments table
---@param name string
---@param folder string
---@return kiln.Conformance
local function new_trial(arguments, name, folder)
  local backend = backends.get(name)
  local examples = backend.examples or {}
  if not backend.examples and backend.options.source then
    examples = { good = { source = "" }, bad = { source = NONSENSE } }
  end
  local good = arguments.good and requests.for_file(name, arguments.good, {}) or examples.good
  local bad = arguments.bad and requests.for_file(name, arguments.bad, {}) or examples.bad
  if not good then
    errors.raise("usage", "%s needs examples = { good = REQUEST, bad = REQUEST }", name)
  end
  return { name = name, folder = folder, good = good, bad = bad }
end

---@param trial kiln.Conformance
---@return kiln.Finding[]
local function run_checks(trial)
  local findings = {}
  for i, each in ipairs(CHECKS) do
    local ok, detail, why_skipped = pcall(each.action, trial)
    local mark = "FAIL"
    if ok then mark = detail and "ok" or "skip" end
    findings[i] = { subject = each.subject, detail = tostring(detail or why_skipped), mark = mark }
    if not trial.artifact then break end -- Every later check needs the first build.
  end
  return findings
end

--- Puts the place of a backend's file or folder first on the plugin path, and gives its name.
---@param wanted string a name, or the path of NAME.lua, of NAME/init.lua or of the folder NAME
---@return string
local function locate(wanted)
  local stem = files.absolute(wanted):gsub("/init%.lua$", ""):gsub("%.lua$", ""):gsub("/+$", "")
  if not (core.kind(stem .. ".lua") or core.kind(stem .. "/init.lua")) then return wanted end
  local folder, name = stem:match "^(.*)/(.*)$"
  kiln.config.plugin_path = { folder, unpack(kiln.config.plugin_path) }
  return name
end

--- Runs the suite on the backend that the command line names.
---@param arguments table
---@return kiln.Finding[]
function M.check(arguments)
  local name = locate(arguments.name)
  local folder =
    assert(core.temporary_folder(files.absolute(os.getenv "TMPDIR" or "/tmp") .. "/kiln-check-"))
  local settings = { cache_dir = folder .. "/cache", cache = true, compile = "auto" }
  local ok, result = pcall(function()
    local trial = new_trial(arguments, name, core.real_path(folder) or folder)
    return kiln.config.patch(settings, run_checks, trial)
  end)
  core.remove(folder)
  if not ok then error(result, 0) end
  return result
end

return M
