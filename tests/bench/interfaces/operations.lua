-- The operations that the case `interfaces` times, as Lua does them. Each is given its input, and
-- returns a function and the arguments to call it with. host.c makes the same calls through
-- kiln_call, wherever kiln.h has no function for the operation. For kiln_launch, an operation that
-- launches a kernel also returns the kernel, its arguments, and any size of its block.
local ffi = require "ffi"
local kiln = require "kiln"
local read = require "bench.programs.read"

ffi.cdef [[
int lstat(const char *path, void *info);
void *dlopen(const char *path, int flags);
]]

local RTLD_NOW = 2

local M = {}

local memory = kiln.tensor("fp32", { shape = 4096 })

--- Returns the arguments of a kernel whose parameters are pairs of a pointer and an integer.
local function pairs_of(pointer, count)
  local arguments = {}
  for i = 1, count do
    arguments[2 * i - 1] = pointer
    arguments[2 * i] = 3
  end
  return arguments
end

--- JSON has no table with both items and fields, so each parameter's name is a field there.
local function define_kernel(fields)
  for _, parameter in ipairs(fields.parameters) do
    parameter[1] = parameter.name
    parameter.name = nil
  end
  return kiln.jit(fields)
end

--- Submits every request, and checks where each artifact came from.
function M.request(input, text)
  if input.warm_up then kiln.load("c", { source = input.warm_up }) end
  return function()
    local futures = {}
    for i, request in ipairs(input.requests) do
      request.source = text
      futures[i] = kiln.submit(input.backend, request)
    end
    for _, future in ipairs(futures) do
      local artifact = future:wait()
      assert(input.is_priming or artifact.outcome == input.outcome, artifact.outcome)
      if input.symbol then assert(kiln.address(artifact:load(), input.symbol)) end
    end
  end, {}
end

function M.explain(input, text)
  return function(source)
    local request = input.requests[1]
    request.source = source
    return assert(kiln.explain(input.backend, request)[1])
  end, { text }
end

function M.call(input)
  local library = kiln.load("c", input.requests[1])
  return library.first, pairs_of(memory:pointer(), input.pairs)
end

function M.jit(input)
  local kernel = define_kernel(input.kernel)
  local arguments = pairs_of(memory:pointer(), input.pairs)
  local function launch(...)
    kernel[1](...)
  end
  return launch, arguments, { kernel = kernel, arguments = arguments }
end

function M.launch(input)
  local kernel = kiln.load("cuda", input.requests[1]).first
  M.buffer = kiln.device.open("cuda"):buffer("float", 1)
  local arguments = pairs_of(ffi.cast("float *", M.buffer.handle), input.pairs)
  local function launch(...)
    kernel:launch(...)
  end
  local bound = { kernel = kernel, arguments = arguments, block = 1 }
  return launch, { { grid = 1, block = 1 }, unpack(arguments) }, bound
end

function M.template(input, text)
  local template = kiln.template { name = "tiled", source = text, grid = function() end }
  return function(fields)
    return template:instantiate(fields).source
  end, { input.instance }
end

function M.memo(input)
  local path = input.file
  local function compute()
    local file = assert(io.open(path, "rb"))
    return file:read "*a"
  end
  return function(key)
    return (kiln.memo(key, compute))
  end, { path }
end

function M.tune(input)
  local kernel = define_kernel(input.kernel)
  return function(arguments, space)
    local result = kiln.tune {
      name = "noise",
      arguments = arguments,
      candidates = { { kernel = kernel, grid = 1, space = space } },
    }
    assert(input.is_priming or result.outcome == input.outcome, result.outcome)
  end, { input.arguments, input.space }
end

-- The rest are floors.

--- A hit must hash the source, and examine the dependencies that exist.
function M.stat(input, text)
  local info = ffi.new "char[256]"
  return function()
    kiln.hash(text)
    for _, path in ipairs(input.paths) do
      ffi.C.lstat(path, info)
    end
  end, {}
end

function M.dlopen(input)
  return function()
    assert(ffi.C.dlopen(input.paths[1], RTLD_NOW) ~= nil)
  end, {}
end

function M.read(input)
  return function()
    for _, path in ipairs(input.paths) do
      read(path)
    end
  end, {}
end

function M.ffi(input)
  M.artifact = kiln.build("c", input.requests[1])
  ffi.cdef(input.declaration)
  M.library = ffi.load(M.artifact:path())
  return M.library.first, pairs_of(memory:pointer(), input.pairs)
end

return M
