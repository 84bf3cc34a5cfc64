-- Reads the kernels and calls that inductor/record.py left in a folder.
local ffi = require "ffi"
local json = require "dkjson"
local read = require "bench.programs.read"

local M = {}

--- Lists the manifest's kernels, each with its `request` and its `folder`.
function M.kernels(folder)
  local manifest = json.decode(read(folder .. "/manifest.json"))
  for _, kernel in ipairs(manifest.kernels) do
    kernel.folder = folder
    kernel.request = {
      name = kernel.file,
      source = read(folder .. "/" .. kernel.file),
      flags = { manifest.flags, "-w" }, -- Inductor discards the warnings too.
      defines = manifest.defines,
      include_dirs = manifest.include_dirs,
      lib_dirs = manifest.lib_dirs,
      libs = manifest.libs,
      functions = { [kernel.entry] = ("void (%s)"):format(table.concat(kernel.argtypes, ", ")) },
    }
  end
  return manifest.kernels
end

local Call = {}
Call.__index = Call

--- Prepares the arguments of a kernel's recorded call.
function M.call(kernel)
  local call = setmetatable({ kernel = kernel, arguments = {}, buffers = {}, outputs = {} }, Call)
  for i, argument in ipairs(kernel.call) do
    call.arguments[i] = argument.value
    if argument.before then
      local before = read(kernel.folder .. "/" .. argument.before)
      call.buffers[i] = ffi.new("char[?] __attribute__((aligned(64)))", #before + 1, before)
      call.arguments[i] = ffi.cast("void *", call.buffers[i])
      if argument.after then
        local after = read(kernel.folder .. "/" .. argument.after)
        table.insert(call.outputs, { buffer = call.buffers[i], before = before, after = after })
      end
    end
  end
  return call
end

function Call:run(library)
  library[self.kernel.entry](unpack(self.arguments))
end

--- Undoes a run, since a kernel may work in place.
function Call:reset()
  for _, output in ipairs(self.outputs) do
    ffi.copy(output.buffer, output.before, #output.before)
  end
end

--- Raises an error unless a run gave PyTorch's result, bit for bit.
function Call:check()
  for _, output in ipairs(self.outputs) do
    assert(ffi.string(output.buffer, #output.after) == output.after, self.kernel.file .. " differs")
  end
end

return M
