-- Compiles a C or C++ unit through distcc, in three entries that feed one another by digest:
--
--   preprocess   here, and watched, so it rests on the headers
--   compile      elsewhere; it rests on that text, the flags and the compiler's version
--   link         here, and watched
local far_flags = require "kiln.plugins.lib.cc.distcc.flags"
local flag_reader = require "kiln.plugins.lib.flags"
local kiln = require "kiln"
local targets = require "kiln.plugins.lib.cc.targets"
local units = require "kiln.plugins.lib.cc.units"

local M = {}

local OBJECT = "kernel.o"
local PREPROCESSED = { c = "kernel.i", ["c++"] = "kernel.ii" }

-- With the user's HOME, distcc finds its list of hosts, and shares their slots among all compiles.
-- Its own fallback would compile here unwatched, and beyond the `jobs` slots.
local DISTCC_ENV = { "HOME", "SSH_AUTH_SOCK", "DISTCC_*" }
local NO_FALLBACK = { DISTCC_FALLBACK = "0", DISTCC_SKIP_LOCAL_RETRY = "1" }

-- Fails early where the assembler plainly reads a file. Stored keys hold this text.
local NO_ASSEMBLER_INPUTS = [[/\.incbin|\.include[ \t"\\]/ { exit 1 }]]

-- Fails unless an object's comments, as readelf lists them, have the version in the first file.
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
---@field names string[] the variables that the backend passes
---@field flags kiln.SortedFlags
---@field text_name string of the preprocessed text

--- Runs a plan on a request's behalf.
---@param build kiln.Distribution
---@param plan table
---@return kiln.Artifact?
---@return kiln.Error?
local function try_stage(build, plan)
  local request, env = build.unit.request, { unpack(build.names) }
  for _, given in ipairs { build.unit.env, request.env or {}, plan.env or {} } do
    for key, value in pairs(given) do
      env[type(key) == "number" and #env + 1 or key] = value
    end
  end
  plan.env, plan.name = env, request.name
  plan.timeout, plan.priority = request.timeout, request.priority
  return kiln.submit("command", plan):try()
end

--- "native" reads no file, so the CPU is staged to be in the key.
---@param build kiln.Distribution
---@return string
local function cpu_of(build)
  local unit = build.unit
  local may_be_native = build.flags.is_native or targets.may_be_native(unit.dialect, unit.request)
  return may_be_native and kiln.cpu.signature or ""
end

--- Has the compiler say its version, and what it makes of the machine's flags.
---@param build kiln.Distribution
---@return string? version as it writes that into objects
---@return string log
local function probe(build)
  local unit = build.unit
  local artifact = try_stage(build, {
    files = { [unit.dialect.source] = "", cpu = cpu_of(build) },
    steps = {
      {
        unit.compiler,
        build.flags.machine,
        "-v",
        "-S",
        "-MD",
        unit.dialect.source,
        depfile = "kernel.d",
      },
    },
    outputs = { "kernel.s" },
  })
  if not artifact then return nil, "" end
  return kiln.files.read(artifact:path()):match '%.ident%s+"([^\n]*)"', artifact.log
end

---@param build kiln.Distribution
---@param text string
---@return kiln.Artifact?
local function preprocess(build, text)
  local unit, name = build.unit, build.text_name
  local command = { unit.compiler, unit.preprocessor, build.flags.near }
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

--- Whether the assembler may read a file, which only this machine has. The answer is stored, so
--- that a hit does not read the text.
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

--- The version is checked within the plan, so that a wrong object is never kept.
---@param build kiln.Distribution
---@param preprocessed kiln.Artifact
---@param flags string[]
---@param version string
---@param jobs integer
---@return kiln.Artifact?
---@return kiln.Error?
local function compile(build, preprocessed, flags, version, jobs)
  return try_stage(build, {
    files = { [build.text_name] = preprocessed, version = version .. "\n" },
    steps = {
      { "distcc", build.unit.compiler, flags, "-c", build.text_name, "-o", OBJECT },
      { "readelf", "-p", ".comment", OBJECT, stdout = "comments" },
      { "awk", SAME_VERSION, "version", "comments" },
    },
    outputs = { OBJECT },
    env = NO_FALLBACK,
    elsewhere = { jobs = jobs, env = DISTCC_ENV },
  })
end

--- Whether the compiler here refuses the text too, and so will say what is wrong with it.
---@param build kiln.Distribution
---@param preprocessed kiln.Artifact
---@return boolean
local function is_faulty(build, preprocessed)
  local flags = flag_reader.words(build.flags.far)
  return not try_stage(build, {
    files = { [build.text_name] = preprocessed },
    steps = { { build.unit.compiler, flags, "-fsyntax-only", build.text_name } },
    outputs = {},
  })
end

--- Once, however many servers fail, and in whatever ways.
---@param failure kiln.Error
local function warn_of(failure)
  if has_warned then return end
  has_warned = true
  local text = failure.kind == "compile" and failure.log or failure.message
  local cause = text:match("[^\n]*\n?[^\n]*"):gsub("\n$", ""):gsub("\n", "; "):gsub(LOG_PREFIX, "")
  if cause:find "^failed to distribute" then cause = "its servers have all failed lately" end
  kiln.warn("distcc cannot be used (%s), so kernels are compiled here", cause)
end

---@param unit kiln.Unit
---@param object kiln.Artifact
---@param log string what the earlier stages printed
---@return kiln.Plan
local function link_plan(unit, object, log)
  local files = units.files(unit)
  files[OBJECT], files.log = object:file(), log
  local linked = setmetatable(
    { has_text = false, object_names = { OBJECT, unpack(unit.object_names) } },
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
  }
end

--- The plan that finishes a unit once distcc has compiled it. None if it is to be built here.
---@param unit kiln.Unit
---@param text string
---@param jobs integer
---@param names string[]
---@return kiln.Plan?
function M.plan(unit, text, jobs, names)
  if jobs < 0 or jobs % 1 ~= 0 then
    kiln.fail("usage", "'distcc' must be a count of compiles, not %s", jobs)
  end
  local flags = far_flags.sort(unit)
  if not flags then return nil end
  local build =
    { unit = unit, names = names, flags = flags, text_name = PREPROCESSED[unit.dialect.language] }
  local version, account = probe(build)
  local resolved = version and far_flags.resolve(flags, account)
  local preprocessed = resolved and preprocess(build, text)
  if not (version and resolved and preprocessed) or may_read_files(preprocessed) then return nil end
  local object, failure = compile(build, preprocessed, resolved, version, jobs)
  if object then return link_plan(unit, object, preprocessed.log .. object.log) end
  if failure and failure.kind ~= "miss" and not is_faulty(build, preprocessed) then
    warn_of(failure)
  end
  return nil
end

return M
