-- What every backend must do, tried in caches of its own.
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

-- Run in a new kiln, which orders its tables differently.
local ASK_AGAIN = [[
local core, plain = require "kiln.base.core", require "kiln.base.plain"
local name, request = unpack(plain.restore(core.decode(io.read "*a")[1]))
local artifact = require("kiln").build(name, request)
io.write(artifact.key, " ", artifact.outcome)]]

---@class kiln.Trial
---@field name string
---@field folder string
---@field good table
---@field bad table?
---@field artifact kiln.Artifact

---@param condition any
---@param format string
local function expect(condition, format, ...)
  if not condition then errors.raise("plugin", format, ...) end
end

--- Each returns a detail, or nil and why it was skipped, and raises an error if it fails.
---@type { [1]: string, [2]: fun(trial: kiln.Trial): string?, string? }[]
local CHECKS = {}

---@param subject string
---@param action fun(trial: kiln.Trial): string?, string?
local function check(subject, action)
  CHECKS[#CHECKS + 1] = { subject, action }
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
---@return string? file one at or below `path` that holds the text
local function find_text(path, text)
  for _, name in ipairs(files.list(path)) do
    local found = find_text(path .. "/" .. name, text)
    if found then return found end
  end
  return (files.read(path) or ""):find(text, 1, true) and path or nil
end

check("leaks no paths", function(trial)
  for _, name in ipairs(trial.artifact:outputs()) do
    expect(
      not find_text(trial.artifact:path(name), trial.folder),
      "%s holds a scratch or cache path",
      name
    )
  end
  local elsewhere =
    kiln.config.patch({ cache_dir = trial.folder .. "/other" }, kiln.build, trial.name, trial.good)
  expect(elsewhere.key == trial.artifact.key, "its key differs in another cache")
  return elsewhere.digest == trial.artifact.digest and ""
    or "but its outputs differ from build to build"
end)

check("loads", function(trial)
  if not backends.get(trial.name).load then return nil, "it has no load" end
  expect(trial.artifact:load() ~= nil, "load returned nothing")
  return ""
end)

check("surfaces errors", function(trial)
  if not trial.bad then return nil, "give examples.bad, or --bad" end
  for _ = 1, 2 do
    local artifact, failure = kiln.submit(trial.name, trial.bad):try()
    expect(not artifact, "the bad example was built")
    expect(failure and failure.kind == "compile", "the error is not of kind compile: %s", failure)
    expect(failure and failure.log ~= "", "the toolchain's message is missing")
  end
  return ""
end)

--- With no examples, a backend that takes source is tried with none, and with nonsense.
---@param arguments table
---@param name string
---@param folder string
---@return kiln.Trial
local function new_trial(arguments, name, folder)
  local backend = backends.get(name)
  local examples = backend.examples
    or backend.options.source and { good = { source = "" }, bad = { source = NONSENSE } }
    or {}
  local good = arguments.good and requests.for_file(name, arguments.good, {}) or examples.good
  local bad = arguments.bad and requests.for_file(name, arguments.bad, {}) or examples.bad
  if not good then
    errors.raise("usage", "%s needs examples = { good = REQUEST, bad = REQUEST }", name)
  end
  return { name = name, folder = folder, good = good, bad = bad }
end

---@param trial kiln.Trial
---@return table[]
local function run_checks(trial)
  local findings = {}
  for i, each in ipairs(CHECKS) do
    local ok, detail, excuse = pcall(each[2], trial)
    findings[i] = {
      subject = each[1],
      detail = tostring(detail or excuse),
      mark = not ok and "FAIL" or detail and "ok" or "skip",
    }
    if not trial.artifact then break end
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

---@param arguments table
---@return table[] findings
function M.check(arguments)
  local name = locate(arguments.name)
  local folder =
    assert(core.temporary_folder(files.absolute(os.getenv "TMPDIR" or "/tmp") .. "/kiln-check-"))
  local settings = { cache_dir = folder .. "/cache", cache = true, compile = "auto" }
  local ok, result = pcall(function()
    return kiln.config.patch(
      settings,
      run_checks,
      new_trial(arguments, name, core.real_path(folder) or folder)
    )
  end)
  core.remove(folder)
  return ok and result or error(result, 0)
end

return M
