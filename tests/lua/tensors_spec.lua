-- Tests kiln.tensor and kiln.dtype.
local dlpack = require "support.dlpack"
local ffi = require "ffi"
local kiln = require "kiln"

local box = require "support.sandbox"(before_each, after_each)

local function layout(tensor)
  return { tensor.type, tensor.shape, tensor.strides, tensor.read_only }
end

local function refused(pattern, ...)
  assert.matches(pattern, box.failure(kiln.tensor, ...).message)
end

describe("a tensor", function()
  local floats = ffi.new("float[12]", 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11)

  it("describes arrays and pointers", function()
    assert.same({ "fp32", { 12 }, { 1 }, false }, layout(kiln.tensor(floats)))
    assert.same({ "u16", { 6 }, { 1 }, false }, layout(kiln.tensor(ffi.new("uint16_t[?]", 6))))
    assert.same({ "fp64", { 2, 3 }, { 3, 1 }, false }, layout(kiln.tensor(ffi.new "double[2][3]")))
    assert.same({ "fp32", nil, nil, true }, layout(kiln.tensor(ffi.cast("const float *", floats))))
    assert.equal("bf16", kiln.tensor(ffi.new(kiln.dtype("bfloat16").c .. "[2]")).type)
    for _, name in ipairs { "float **", "float *[2]", "int (*)(int)", "struct { int a; }", "int" } do
      refused("expected an FFI array", ffi.new(name))
    end
  end)

  it("reads each form of DLPack, by value or by pointer", function()
    for _, name in ipairs { "DLTensor", "DLManagedTensor", "DLManagedTensorVersioned" } do
      local outer, inner = dlpack.floats(name, floats, { 2, 3 })
      inner.byte_offset = 8
      for _, given in ipairs { outer, ffi.cast(name .. " *", outer) } do
        assert.same({ "fp32", { 2, 3 }, { 3, 1 }, false }, layout(kiln.tensor(given)))
        assert.equal(2, kiln.tensor(given):pointer()[0])
      end
    end
    local outer, inner = dlpack.floats("DLManagedTensorVersioned", floats, { 2, 3 }, { 1, 2 })
    outer.flags, inner.device.device_type = 1, dlpack.CUDA
    local tensor = kiln.tensor(outer)
    assert.same({ "fp32", { 2, 3 }, { 1, 2 }, true }, layout(tensor))
    assert.same(
      { false, true, false },
      { tensor:is_on "host", tensor:is_on("cuda", 0), tensor:is_on("cuda", 1) }
    )
    inner.dtype.lanes = 4
    refused("4 lanes is not supported", outer)
    outer.version.major = 2
    refused("DLPack 2", outer)
  end)

  it("makes views, which stay within memory of a known size", function()
    local rows = kiln.tensor(floats, { shape = { 3, 4 } })
    assert.same(
      { "u8", { 3, 16 }, { 16, 1 }, false },
      layout(kiln.tensor(rows, { type = "uint8" }))
    )
    assert.same(
      { "fp64", { 3, 2 }, { 2, 1 }, false },
      layout(kiln.tensor(rows, { type = "double" }))
    )
    assert.equal(11, kiln.tensor(rows, { shape = 12, strides = -1, offset = 11 }):pointer()[0])
    refused("takes bytes 4 to 52 of memory that has 48", floats, { offset = 1 })
    refused("takes bytes %-4 to", floats, { shape = 2, strides = -1 })
    refused(
      "not whole numbers of fp64",
      kiln.tensor(floats, { shape = { 4, 3 } }),
      { type = "fp64" }
    )
    refused("one stride for each", floats, { shape = { 2, 2 }, strides = { 1 } })
    refused("shape cannot hold 1.5", floats, { shape = 1.5 })
    refused("did you mean 'strides'", floats, { stride = 1 })
    refused("did you mean 'fp32'", floats, { type = "fp23" })
  end)

  it("makes aligned, zeroed memory, which its views keep", function()
    local view = kiln.tensor(kiln.tensor("i32", { shape = { 1000, 1000 } }), { shape = 5 })
    collectgarbage()
    collectgarbage()
    assert.equal(0, tonumber(ffi.cast("uintptr_t", view.data) % 64))
    assert.equal(0, view:pointer()[999999])
    refused("needs a shape", "i32")
    refused("no memory for a tensor", "i32", { shape = { 2 ^ 40, 2 ^ 40 } })
  end)
end)
