-- DLPack tensors, declared as a host would: from dlpack.h itself.
local ffi = require "ffi"
local process = require "support.process"

local M = { CPU = 1, CUDA = 2 }

local header =
  process.run { "gcc", "-E", "-P", "-D_STDINT_H", "-D_STDDEF_H", "--include=dlpack/dlpack.h", "-" }
ffi.cdef(header)
if header:find "struct DLManagedTensorVersioned" then -- Not every release has the typedef.
  ffi.cdef "typedef struct DLManagedTensorVersioned DLManagedTensorVersioned;"
else -- It came with DLPack 1.0.
  ffi.cdef [[
  typedef struct {
    struct { uint32_t major, minor; } version;
    void *manager_ctx, *deleter;
    uint64_t flags;
    DLTensor dl_tensor;
  } DLManagedTensorVersioned;]]
end

local kept = {}

--- A structure of that name, over some floats.
function M.floats(name, data, shape, strides)
  local outer = ffi.new(name)
  local tensor = name == "DLTensor" and outer or outer.dl_tensor
  local sizes, steps =
    ffi.new("int64_t[?]", #shape, shape), strides and ffi.new("int64_t[?]", #strides, strides)
  tensor.data, tensor.ndim, tensor.shape, tensor.strides = data, #shape, sizes, steps
  tensor.device.device_type, tensor.dtype = M.CPU, { 2, 32, 1 }
  if name:find "Versioned" then outer.version.major = 1 end
  kept[#kept + 1] = { data, sizes, steps }
  return outer, tensor
end

return M
