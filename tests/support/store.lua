-- What the tests of the store share, in their own process and in those they start.
local disk = require "support.disk"
local json = require "dkjson"
local kiln = require "kiln"
local posix = require "support.posix"
local process = require "support.process"

local M = {}

-- Has no steps, so entries are quick to make.
kiln.backend {
  name = "text",
  options = { text = { type = "string", required = true } },
  plan = function(request)
    return { files = { out = request.text }, steps = {}, outputs = { "out" } }
  end,
}

function M.text(text)
  local artifact = kiln.build("text", { text = tostring(text), name = tostring(text):sub(1, 20) })
  assert(disk.read(artifact:path()) == tostring(text), "a wrong answer")
  return artifact
end

--- Builds the texts from 1 to `count`, keeps none, and returns how many were hits.
function M.texts(count)
  local hits = kiln.stats().hits
  for first = 1, count, 20 do
    local futures = {}
    for i = first, math.min(first + 19, count) do
      futures[i] = kiln.submit("text", { text = tostring(i) })
    end
    for i, future in pairs(futures) do
      assert(disk.read(future:wait():path()) == tostring(i), "a wrong answer")
    end
    collectgarbage()
  end
  return kiln.stats().hits - hits
end

--- A C kernel whose `value` returns the number.
function M.kernel(number)
  local source = ("int value(void) { return %d; }"):format(number)
  return kiln.build("c", { source = source, functions = { value = "int (void)" } })
end

--- Starts Lua text in a new kiln, in which this module is `store`.
function M.start(box, script, options)
  return box:start('local store = require "support.store" ' .. script, options)
end

--- Loads and calls a kernel in a new kiln. Returns the outcome, and what went to standard error.
function M.ask(box, number, options)
  local script = "local kernel = store.kernel(%d) print(kernel:load().value(), kernel.outcome)"
  local child = M.start(box, script:format(number), options)
  local value, outcome = child:output():match "^(%d+)\t(%a+)$"
  assert(tonumber(value) == number, "a wrong answer")
  return outcome, child.stderr
end

--- What `kiln cache ... --json` reports.
function M.report(...)
  local argv = { disk.kiln, "cache", ... }
  argv[#argv + 1] = "--json"
  return (assert(json.decode(process.run(argv))))
end

--- Builds one of the C files here as a library to preload.
function M.preload(box, name)
  local source, library = ("%s/tests/support/%s.c"):format(disk.root, name), box:path(name .. ".so")
  process.run { "gcc", "-D_GNU_SOURCE", "-shared", "-fPIC", source, "-o", library }
  return library
end

--- Options for a process that meets one of the faults in faults.c.
function M.fault(box, name, path)
  local env = { FAULT = name, FAULT_PATH = path, FAULT_WITNESS = box:path "struck" }
  env.LD_PRELOAD = M.preload(box, "faults")
  return { env = env }
end

--- Changes a file's content in place, even if it is read-only.
function M.rewrite(path, change)
  local mode = posix.sys.stat.stat(path).st_mode
  posix.sys.stat.chmod(path, tonumber("600", 8))
  disk.write(path, (change(disk.read(path))))
  posix.sys.stat.chmod(path, mode)
end

function M.await_file(path)
  process.eventually(function()
    return disk.exists(path)
  end, path)
end

--- Waits until no runner is left in a cache.
function M.await_quiet(cache)
  process.eventually(function()
    return #disk.list(cache .. "/v1/live") == 0
  end, "the runners to leave")
end

return M
