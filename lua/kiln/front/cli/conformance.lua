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
local OVERLAPPING_BUILDS = 2
local NONSENSE = "?! this (is not ] source }\n"

-- This script repeats a request in a new process, where `pairs` visits keys in another order.
local ASK_AGAIN = [[
local core, plain = require "kiln.base.core", require "kiln.base.plain"
local name, request = unpack(plain.restore(core.decode(io.read "*a")[1]))
local artifact = require("kiln").build(name, request)
io.write(artifact.key, " ", artifact.outcome)]]

local NOT_KEPT = "Keep the steps' writes in the scratch folder, HOME or TMPDIR. If the tool has a "
  .. "cache of its own, or writes files that do not matter, declare those in the plan's `caches` "
  .. "or `noise`."

--- What to do about each way in which a check can fail.
local REMEDIES = {
  toolchain = "Install the program, or put it on PATH.",
  build = "Run the steps by hand, and mend the plan or the good example. `kiln build` shows a plan "
    .. "with --dry-run, and keeps what its steps wrote with --keep-scratch.",
  not_kept = NOT_KEPT,
  repeats = "Make `plan` give the same files, steps and variables each time, with no time, counter "
    .. "or temporary path, and keep the steps from changing what they read.",
  keys = "Sort the keys of any table that `plan` goes through with pairs (kiln.util.sorted_keys), "
    .. "and keep process ids, addresses and times out of the plan.",
  outputs = "Name files relative to the scratch folder, and have the tool leave its working folder "
    .. "out of what it writes. Most have a flag that strips or remaps paths.",
  cache_path = "Stage another artifact with artifact:file(), and keep its path out of the plan.",
  overlap = "Give each build files of its own: use the scratch folder or TMPDIR in place of a "
    .. "fixed path, and no shared lock, port or server. "
    .. NOT_KEPT,
  load = "Have `load` return what the user is to call, such as kiln.library(artifact:path(), ...).",
  status = "Have a step exit with a status other than 0 when the tool rejects its source. In a "
    .. "shell script, begin with `set -e`. Or choose a bad example that the tool does reject.",
  kind = "Leave it to a step to reject the source, by exiting with a status other than 0, or raise "
    .. 'kiln.fail("compile", ...).',
  log = "Let the tool's messages reach the log: do not redirect them with `stderr` or `stdout`.",
}

--- What the checks of one backend share.
---@class kiln.Conformance
---@field name string the backend's name
---@field folder string a temporary folder
---@field good table a request that must build
---@field bad table? a request that must fail to compile
---@field artifact kiln.Artifact what the first check built
---@field is_repeatable? boolean whether two builds, one after the other, had the same outputs
---@field remedy string what to do if the running check fails at this point

--- Returns a backend's examples. One that has none but takes a source is tried on an empty one.
---@param backend kiln.Backend
---@return { good: table?, bad: table? }
function M.examples_of(backend)
  if backend.examples then return backend.examples end
  if not backend.options.source then return {} end
  return { good = { source = "" }, bad = { source = NONSENSE } }
end

---@param condition any
---@param format string
local function expect(condition, format, ...)
  if not condition then errors.raise("plugin", format, ...) end
end

---@type { subject: string, action: function }[]
local CHECKS = {}

--- Adds a check. Its action raises an error if the check fails. Otherwise the action returns a
--- detail to show, or else nil and the reason why the check was skipped. Before each thing that may
--- fail, it sets the trial's `remedy`.
---@param subject string
---@param action fun(trial: kiln.Conformance): string?, string?
local function check(subject, action)
  CHECKS[#CHECKS + 1] = { subject = subject, action = action }
end

check("builds", function(trial)
  trial.remedy = REMEDIES.build
  local artifact, failure = kiln.submit(trial.name, trial.good):try()
  if failure and failure.kind == "toolchain" then trial.remedy = REMEDIES.toolchain end
  trial.artifact = artifact or error(failure, 0)
  return table.concat(trial.artifact:outputs(), ", ")
end)

check("hits on repeat", function(trial)
  trial.remedy = trial.artifact.not_kept and REMEDIES.not_kept or REMEDIES.repeats
  local again = kiln.build(trial.name, trial.good)
  expect(again.outcome == "cached", "it was built again: %s", table.concat(again:explain(), "; "))
  return ""
end)

check("has stable keys", function(trial)
  if trial.artifact.not_kept then return nil, "its result was not kept" end
  trial.remedy = REMEDIES.keys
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
  trial.remedy = REMEDIES.outputs
  for _, name in ipairs(trial.artifact:outputs()) do
    local leaking = find_text(trial.artifact:path(name), trial.folder)
    expect(not leaking, "%s holds a scratch or cache path", name)
  end
  trial.remedy = REMEDIES.cache_path
  local elsewhere =
    kiln.config.patch({ cache_dir = trial.folder .. "/other" }, kiln.build, trial.name, trial.good)
  expect(elsewhere.key == trial.artifact.key, "its key differs in another cache")
  trial.is_repeatable = elsewhere.digest == trial.artifact.digest
  return trial.is_repeatable and "" or "but its outputs differ from build to build"
end)

--- Submits a copy of the good example that has a key of its own, as equal requests would wait for
--- each other. The salt makes its stages miss too.
---@param trial kiln.Conformance
---@param number integer
---@param cache_dir string
---@return kiln.Future
local function submit_copy(trial, number, cache_dir)
  local request = plain.copy(trial.good)
  request.env = plain.copy(request.env or {})
  request.env.PLUGIN_CHECK_COPY = number
  local settings = { salt = "overlap", jobs = OVERLAPPING_BUILDS, cache_dir = cache_dir }
  return kiln.config.patch(settings, kiln.submit, trial.name, request)
end

check("overlaps builds", function(trial)
  trial.remedy = REMEDIES.overlap
  local builds = {}
  for i = 1, OVERLAPPING_BUILDS do
    builds[i] = submit_copy(trial, i, kiln.config.cache_dir)
  end
  local built = kiln.wait(builds)
  if built[1].key == built[2].key then return nil, "its key ignores the request's env" end
  for i, artifact in ipairs(built) do
    local is_kept = trial.artifact.not_kept or not artifact.not_kept
    expect(is_kept, "beside another build, it was not kept: %s", artifact.not_kept)
    -- Outputs may differ only because they hold the key, which building the copy alone will show.
    if trial.is_repeatable and artifact.digest ~= trial.artifact.digest then
      local alone = submit_copy(trial, i, trial.folder .. "/other"):wait()
      expect(alone.digest == artifact.digest, "beside another build, its outputs differ")
    end
  end
  return ""
end)

check("loads", function(trial)
  if not backends.get(trial.name).load then return nil, "it has no load" end
  trial.remedy = REMEDIES.load
  expect(trial.artifact:load() ~= nil, "load returned nothing")
  return ""
end)

check("surfaces errors", function(trial)
  if not trial.bad then return nil, "give examples.bad, or --bad" end
  for _ = 1, 2 do -- The second time, the failure comes from the cache.
    trial.remedy = REMEDIES.kind
    local artifact, failure = kiln.submit(trial.name, trial.bad):try()
    if artifact then trial.remedy = REMEDIES.status end
    expect(not artifact, "the bad example was built")
    expect(failure and failure.kind == "compile", "the error is not of kind compile: %s", failure)
    trial.remedy = REMEDIES.log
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
  local examples = M.examples_of(backends.get(name))
  local good = arguments.good and requests.for_file(name, arguments.good, {}) or examples.good
  local bad = arguments.bad and requests.for_file(name, arguments.bad, {}) or examples.bad
  if not good then
    errors.raise("usage", "%s needs examples = { good = REQUEST, bad = REQUEST }", name)
  end
  return { name = name, folder = folder, good = good, bad = bad, remedy = "" }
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
    if not ok then findings[i].remedy = trial.remedy end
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

--- Says whether a finding has a command to paste, which needs the files in the temporary caches.
---@param findings kiln.Finding[]
---@return boolean
local function has_command(findings)
  for _, finding in ipairs(findings) do
    if finding.detail:find "\nto repeat " then return true end
  end
  return false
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
  if
    ok and has_command(result --[[@as kiln.Finding[] ]])
  then
    kiln.warn("%s is left in place, since a command to repeat a failure needs it", folder)
  else
    core.remove(folder)
  end
  if not ok then error(result, 0) end
  return result
end

return M
