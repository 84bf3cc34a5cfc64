-- Compiles a C or C++ unit on other machines, through distcc. kiln cannot trace a remote compiler,
-- so the build is split into three cache entries, each keyed by the digest of the one before:
--
--   preprocess   local and traced, so it depends on the headers
--   compile      remote; its key holds the preprocessed text, the flags and the compiler's version
--   link         local and traced
--
-- If any stage cannot be done this way, the caller builds the whole unit locally.
local remote_flags = require "kiln.plugins.lib.cc.distcc.flags"
local flag_reader = require "kiln.plugins.lib.flags"
local kiln = require "kiln"
local targets = require "kiln.plugins.lib.cc.targets"
local units = require "kiln.plugins.lib.cc.units"

local M = {}

local PREPROCESSED = { c = "kernel.i", ["c++"] = "kernel.ii" }

-- With the user's HOME, distcc finds its list of hosts, and shares their slots among all compiles.
local DISTCC_ENV = { "HOME", "SSH_AUTH_SOCK", "DISTCC_*" }
-- distcc's own fallback would compile locally, untraced and beyond the `jobs` slots.
local NO_FALLBACK = { DISTCC_FALLBACK = "0", DISTCC_SKIP_LOCAL_RETRY = "1" }

-- This awk program fails early where the assembler plainly reads a file. Stored keys hold its text.
local NO_ASSEMBLER_INPUTS = [[/\.incbin|\.include[ \t"\\]/ { exit 1 }]]

-- This awk program reads the local compiler's version and then an object's comments, as readelf
-- lists them. It fails unless the comments have that version.
local SAME_VERSION = [[
NR == 1 { here = $0; next }
sub(/^ *\[ *[0-9a-f]+\] +/, "") { there = $0; if (there == here) exit }
END {
  if (there == here) exit
  print "its object is refused, as it is from \"" there "\" and this machine has \"" here "\""
  exit 1
}]]

local LOG_PREFIX = "distcc%[%d+%] [%w_() ]-%a+: "

local has_warned = false

--- What the stages of one build share.
---@class kiln.Distribution
---@field unit kiln.Unit
---@field names string[] the environment variables that the backend passes to steps
---@field flags kiln.SortedFlags
---@field text_name string the file name of the preprocessed text
---@field object_name string

--- Builds one stage through the `command` backend, with the request's name, variables and limits.
---@param build kiln.Distribution
---@param plan table
---@return kiln.Artifact?
---@return kiln.Error?
local function try_stage(build, plan)
  local request = build.unit.request
  local env = { unpack(build.names) }
  for _, given in ipairs { build.unit.env, request.env or {}, plan.env or {} } do
    for key, value in pairs(given) do
      env[type(key) == "number" and #env + 1 or key] = value
    end
  end
  plan.env = env
  plan.name = request.name
  plan.timeout = request.timeout
  plan.priority = request.priority
  return kiln.submit("command", plan):try()
end

--- Gives the text of a file to stage, which puts this CPU in a stage's key if it matters. Tracing
--- cannot see that dependency, because "native" reads no file.
---@param build kiln.Distribution
---@return string
local function cpu_of(build)
  local unit = build.unit
  local may_be_native = build.flags.is_native or targets.may_be_native(unit.language, unit.request)
  return may_be_native and kiln.cpu.signature or ""
end

--- Asks the local compiler for its version, and for what it makes of the machine's flags.
---@param build kiln.Distribution
---@return string? version as the compiler writes it into objects
---@return string log what the compiler printed with -v
local function probe(build)
  local unit = build.unit
  local artifact = try_stage(build, {
    files = { [unit.language.source] = "", cpu = cpu_of(build) },
    steps = {
      {
        unit.compiler,
        build.flags.machine,
        "-v",
        "-S",
        "-MD",
        unit.language.source,
        depfile = "kernel.d",
      },
    },
    outputs = { "kernel.s" },
  })
  if not artifact then return nil, "" end
  return kiln.files.read(artifact:path()):match '%.ident%s+"([^\n]*)"', artifact.log
end

--- Preprocesses the source locally. Returns nil if that fails.
---@param build kiln.Distribution
---@param text string
---@return kiln.Artifact?
local function preprocess(build, text)
  local unit = build.unit
  local name = build.text_name
  local command = { unit.compiler, unit.preprocessor, build.flags.preprocess }
  return (
    try_stage(build, {
      files = { [unit.source] = text, cpu = cpu_of(build) },
      steps = {
        { command, "-E", "-MD", "-MF", "kernel.d", unit.source, "-o", name, depfile = "kernel.d" },
        { "awk", NO_ASSEMBLER_INPUTS, name },
      },
      outputs = { name },
      search = units.search(unit),
    })
  )
end

--- Tells whether the assembler may read a file, which only this machine would have. The answer is
--- stored, so that a cache hit does not read the text.
---@param preprocessed kiln.Artifact
---@return boolean
local function may_read_files(preprocessed)
  local name = "the assembler's inputs in " .. preprocessed.digest
  local directive = kiln.store.get(name)
  if not directive then
    local literals = require "kiln.plugins.lib.cc.checks.literals"
    directive = literals.find_reading_directive(preprocessed:read()) or ""
    kiln.store.put(name, directive)
  end
  return directive ~= ""
end

--- Gives a unit's `path_map` in a form that travels. distcc's server takes any argument that ends
--- as a source's name does for the source, so the suffix is left off both sides of the map.
---@param unit kiln.Unit
---@return string|false
local function remote_path_map(unit)
  local flag, suffix, path = (unit.path_map or { "" })[1]:match "^(.-=.-%.)([%w+]+)(=.*%.)%2$"
  return suffix ~= nil and flag .. path
end

--- Compiles the preprocessed text remotely. The plan itself checks the remote compiler's version,
--- so that an object from another version is never cached.
---@param build kiln.Distribution
---@param preprocessed kiln.Artifact
---@param flags string[]
---@param version string the local compiler's
---@param jobs integer how many compiles may be in flight
---@return kiln.Artifact?
---@return kiln.Error?
local function compile(build, preprocessed, flags, version, jobs)
  local unit, object = build.unit, build.object_name
  return try_stage(build, {
    files = { [build.text_name] = preprocessed, version = version .. "\n" },
    steps = {
      {
        "distcc",
        unit.compiler,
        flags,
        remote_path_map(unit),
        "-c",
        build.text_name,
        "-o",
        object,
      },
      { "readelf", "-p", ".comment", object, stdout = "comments" },
      { "awk", SAME_VERSION, "version", "comments" },
    },
    outputs = { object },
    env = NO_FALLBACK,
    elsewhere = { jobs = jobs, env = DISTCC_ENV },
  })
end

--- Tells whether the local compiler rejects the text too. If so the fault is in the source, and the
--- local build will report it.
---@param build kiln.Distribution
---@param preprocessed kiln.Artifact
---@return boolean
local function is_faulty(build, preprocessed)
  local flags = flag_reader.words(build.flags.compile)
  return not try_stage(build, {
    files = { [build.text_name] = preprocessed },
    steps = { { build.unit.compiler, flags, "-fsyntax-only", build.text_name } },
    outputs = {},
  })
end

--- Warns that distcc has failed. The warning is given once, however many servers fail.
---@param failure kiln.Error
local function warn_of(failure)
  if has_warned then return end
  has_warned = true
  local text = failure.kind == "compile" and failure.log or failure.message
  local cause = text:match("[^\n]*\n?[^\n]*"):gsub("\n$", ""):gsub("\n", "; "):gsub(LOG_PREFIX, "")
  if cause:find "^failed to distribute" then cause = "its servers have all failed lately" end
  kiln.warn("distcc cannot be used (%s), so kernels are compiled here", cause)
end

--- Gives the plan that links the remotely compiled object.
---@param unit kiln.Unit
---@param object kiln.Artifact
---@param log string what the earlier stages printed
---@return kiln.Plan
local function link_plan(unit, object, log)
  local files = units.files(unit)
  local file = object:file()
  files[file.name] = file
  files.log = log
  local linked = setmetatable(
    { has_text = false, object_names = { file.name, unpack(unit.object_names) } },
    { __index = unit }
  )
  return {
    files = files,
    steps = {
      log ~= "" and { "cat", "log" },
      unit.request.output ~= "object" and units.step(linked),
      unit.last_step,
    },
    outputs = unit.outputs,
    env = unit.env,
    inputs = unit.flags.files,
    search = units.search(unit),
    side_outputs = units.side_outputs(unit),
  }
end

--- Compiles a unit through distcc, and gives the plan that finishes it.
---@param unit kiln.Unit
---@param text string the source
---@param jobs integer how many compiles may be in flight
---@param names string[] the environment variables that the backend passes to steps
---@return kiln.Plan? plan nil if the unit must be built locally
function M.plan(unit, text, jobs, names)
  if not kiln.util.ranges.is_integer(jobs, 0) then
    kiln.fail("usage", "'distcc' must be a count of compiles, not %s", jobs)
  end
  local flags = remote_flags.sort(unit)
  if not flags then return nil end
  local build =
    { unit = unit, names = names, flags = flags, text_name = PREPROCESSED[unit.language.x_name] }
  local is_object = unit.request.output == "object"
  build.object_name = is_object and unit.outputs[1] or unit.source:gsub("[^.]*$", "o", 1)
  local version, verbose_log = probe(build)
  if not version then return nil end
  local resolved = remote_flags.resolve(flags, verbose_log)
  if not resolved then return nil end
  local preprocessed = preprocess(build, text)
  if not preprocessed or may_read_files(preprocessed) then return nil end
  local object, failure = compile(build, preprocessed, resolved, version, jobs)
  if object then return link_plan(unit, object, preprocessed.log .. object.log) end
  if failure and failure.kind ~= "miss" and not is_faulty(build, preprocessed) then
    warn_of(failure)
  end
  return nil
end

return M
