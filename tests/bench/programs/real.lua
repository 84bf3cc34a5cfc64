-- real FOLDER: builds and loads the kernels that inductor/record.py left there, then checks those
-- whose calls it recorded against PyTorch's results.
local ffi = require "ffi"
local json = require "dkjson"
local now = require "bench.programs.clock"

local function read(name)
  local file = assert(io.open(arg[1] .. "/" .. name, "rb"))
  local text = file:read "*a"
  file:close()
  return text
end

local manifest, requests = json.decode(read "manifest.json"), {}
for i, kernel in ipairs(manifest.kernels) do
  requests[i] = {
    name = kernel.file,
    source = read(kernel.file),
    flags = manifest.flags,
    defines = manifest.defines,
    include_dirs = manifest.include_dirs,
    lib_dirs = manifest.lib_dirs,
    libs = manifest.libs,
    functions = { [kernel.entry] = ("void (%s)"):format(table.concat(kernel.argtypes, ", ")) },
  }
end

local start = now()
local kiln = require "kiln"
local libraries = {}
for i, request in ipairs(requests) do
  libraries[i] = kiln.submit("cpp", request)
end
for i, artifact in ipairs(kiln.wait(libraries)) do
  libraries[i] = artifact:load()
end
local seconds = now() - start

local function check(kernel, library)
  local arguments = {}
  for i, argument in ipairs(kernel.call) do
    local before = argument.before and read(argument.before)
    arguments[i] = before and ffi.new("char[?] __attribute__((aligned(64)))", #before + 1, before)
      or argument.value
  end
  local pointers = {}
  for i, argument in ipairs(arguments) do
    pointers[i] = type(argument) == "cdata" and ffi.cast("void *", argument) or argument
  end
  library[kernel.entry](unpack(pointers))
  for i, argument in ipairs(kernel.call) do
    local after = argument.after and read(argument.after)
    assert(not after or ffi.string(arguments[i], #after) == after, kernel.file .. " differs")
  end
end

local checked = 0
for i, kernel in ipairs(manifest.kernels) do
  if kernel.call then check(kernel, libraries[i]) end
  checked = checked + (kernel.call and 1 or 0)
end
local compiles = kiln.stats().compiles
print(
  json.encode { seconds = seconds, kernels = #libraries, checked = checked, compiles = compiles }
)
