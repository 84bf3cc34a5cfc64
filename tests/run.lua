-- ./dev test [WORD...]: runs the test files whose paths hold any of the words, or all, and counts.
-- With KILN_TEST_STRICT, a skipped test fails unless its reason begins "optional:", and some
-- files run in a minimal Debian 13 too.
package.path = arg[0]:gsub("run%.lua$", "?.lua;") .. package.path
local disk = require "support.disk"
local gvisor = require "support.gvisor"
local kiln = require "kiln"
local process = require "support.process"
local runner = require "support.suites"
local toolchains = require "support.toolchains"

local SECONDS = 900
-- Between them these take the runner, the store and the binding down their main paths.
local ALSO_SANITIZED =
  { "lua/plans_spec", "lua/library_spec", "lua/headers_spec", "lua/memo_spec", "lua/explain_spec" }
-- CI runs these again in a minimal Debian 13. Each has failed there, or depends on versions.
local ALSO_IN_DEBIAN_13 = [[
  lua/pickle_spec lua/source_folder_spec lua/statics_spec lua/tcc_spec lua/template_spec
  lua/tensors_spec system/cc_compilers_spec system/cc_explain_spec system/cc_remote_spec
  system/checkouts_spec system/distcc_spec system/side_outputs_spec system/stored_spec]]

local reports, scratch = disk.temporary_folder(), disk.temporary_folder()
local suites = {}

local function is_wanted(name)
  return runner.is_wanted(name, arg)
end

local function add(name, argv, env)
  env.ASAN_OPTIONS = ("log_path=%s/%d"):format(reports, #suites + 1)
  env.UBSAN_OPTIONS = env.ASAN_OPTIONS
  if is_wanted(name) then suites[#suites + 1] = { name = name, argv = argv, env = env } end
end

---@param wrap? fun(argv: string[]): string[] makes the command that runs the spec's own
local function add_spec(name, tree, label, wrap)
  local argv, env = runner.busted(name, tree)
  if wrap and is_wanted(name .. label) then argv = wrap(argv) end
  add(name .. label, argv, env)
end

local function under_gvisor(argv)
  local lacking = gvisor.lacking()
  if lacking then return { "echo", "ok 1 - # SKIP " .. lacking } end
  return gvisor.wrapper(scratch .. "/runsc", "overlay", unpack(argv))
end

local function add_pytest(name, path, toolchain)
  local python = toolchains.python(toolchain)
  if not python then return add(name, { "echo", "ok 1 - # SKIP needs ./dev setup all" }, {}) end
  local argv, env = runner.pytest(python, path, scratch .. "/" .. #suites)
  env.HF_HOME = toolchains.models
  add(name, argv, env)
end

--- A test of torch.compile runs with PyPI's newest PyTorch, or with each in KILN_TEST_TORCH.
local function add_torch(name, path)
  local versions = os.getenv "KILN_TEST_TORCH" or ""
  if versions == "" then add_pytest(name, path, "pypi-torch") end
  for version in versions:gmatch "%S+" do
    add_pytest(("%s (%s)"):format(name, version), path, "pypi-torch-" .. version)
  end
end

--- A file's imports say which Python it needs. One that imports Triton runs with each Triton.
local function add_python(name, path)
  local text = disk.read(path)
  if text:find "\nimport triton\n" or text:find "\nimport real_kernels\n" then
    add_pytest(name, path, "kernels")
    add_pytest(name .. " (3.6)", path, "kernels-3.6")
  elseif name:find "^python/test_torch" then
    add_torch(name, path)
  else
    add_pytest(name, path, text:find "\nimport torch\n" and "torch" or "python")
  end
end

local function add_debian_13()
  local argv = { disk.root .. "/dev", "test", "--in", "debian13" }
  for name in ALSO_IN_DEBIAN_13:gmatch "%S+" do
    table.insert(argv, name)
  end
  add("debian13", argv, {})
end

local function find_suites()
  if os.getenv "KILN_TEST_STRICT" then add_debian_13() end
  local release, sanitized = disk.root .. "/build", disk.root .. "/build/sanitize"
  add_spec("system/staleness_spec", release, " (gvisor)", under_gvisor)
  for _, path in ipairs(runner.files()) do
    if path:find "%.py$" then
      add_python(runner.name_of(path), path)
    else
      add_spec(runner.name_of(path), release, "")
    end
  end
  for _, name in ipairs(ALSO_SANITIZED) do
    add_spec(name, sanitized, " (sanitized)")
  end
  for label, tree in pairs { core = release, ["core (sanitized)"] = sanitized } do
    local env = { CMOCKA_MESSAGE_OUTPUT = "TAP", KILN_TEST_TREE = tree }
    add(label, { tree .. "/tests/core-tests" }, env)
  end
end

local totals = { passed = 0, failed = tonumber(os.getenv "KILN_TEST_FAILED_BEFORE" or 0) }

--- Counts the tests in a suite's TAP, or takes the totals from another run of this script.
local function count(output)
  local passed, failed = output:match "\n(%d+) passed, (%d+) failed\n$"
  if passed then return { passed = tonumber(passed), failed = tonumber(failed) } end
  local results = runner.results(output)
  local counts = { passed = #results.passed, failed = #results.failed }
  for _, line in ipairs(results.skipped) do
    print("  " .. line)
    local is_excused = not os.getenv "KILN_TEST_STRICT" or line:find "optional:"
    if not is_excused then counts.failed = counts.failed + 1 end
  end
  return counts
end

local function sanitizer_reports(index)
  local texts = {}
  for _, path in ipairs(disk.list(reports)) do
    if path:find("/" .. index .. "%.%d+$") then texts[#texts + 1] = disk.read(path) end
  end
  return table.concat(texts)
end

local function conclude(suite, index)
  local findings = sanitizer_reports(index)
  local counts = count(suite.stdout)
  if suite.status ~= 0 or findings ~= "" then counts.failed = math.max(counts.failed, 1) end
  local line = "%-36s %3d ok, %d not  (%.0f s)"
  print(line:format(suite.name, counts.passed, counts.failed, suite.seconds))
  if counts.failed > 0 then
    io.write((("\n" .. suite.stdout):gsub("\nok [^\n]*", "")), suite.stderr, findings)
    print("exit status " .. tostring(suite.status))
  end
  totals.passed, totals.failed = totals.passed + counts.passed, totals.failed + counts.failed
end

io.stdout:setvbuf "line"
find_suites()
runner.run(suites, kiln.config.jobs, function()
  return SECONDS
end, conclude)
disk.remove(reports)
process.eventually(function() -- A runner may still be clearing up.
  return pcall(disk.remove, scratch)
end)
print(("%d passed, %d failed"):format(totals.passed, totals.failed))
os.exit(totals.failed == 0 and totals.passed > 0 and 0 or 1)
