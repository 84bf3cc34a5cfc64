-- The types, constants and functions of HalideRuntime.h that kiln uses, declared for the FFI. The
-- types have a prefix, so that they cannot clash with a host's own declarations. A test checks
-- everything here against the real header.
local ffi = require "ffi"

local M = {}

M.types = [[
struct kiln_halide_type_t { uint8_t code; uint8_t bits; uint16_t lanes; };
struct kiln_halide_dimension_t { int32_t min; int32_t extent; int32_t stride; uint32_t flags; };
struct kiln_halide_buffer_t {
  uint64_t device;
  const void *device_interface;
  void *host;
  uint64_t flags;
  struct kiln_halide_type_t type;
  int32_t dimensions;
  struct kiln_halide_dimension_t *dim;
  void *padding;
};
struct kiln_halide_filter_argument_t {
  const char *name;
  int32_t kind;
  int32_t dimensions;
  struct kiln_halide_type_t type;
  const void *scalar_def;
  const void *scalar_min;
  const void *scalar_max;
  const void *scalar_estimate;
  const void *buffer_estimates;
};
struct kiln_halide_filter_metadata_t {
  int32_t version;
  int32_t num_arguments;
  const struct kiln_halide_filter_argument_t *arguments;
  const char *target;
  const char *name;
};
]]
ffi.cdef(M.types)

--- The user context that Halide passes to its hooks during a call. It must match hooks.c.
M.Call = ffi.typeof "struct { void *context, *stream; int has_failed; char message[1024]; }"

M.constants = {
  halide_type_int = 0,
  halide_type_uint = 1,
  halide_type_float = 2,
  halide_type_handle = 3,
  halide_type_bfloat = 4,
  halide_argument_kind_input_scalar = 0,
  halide_argument_kind_input_buffer = 1,
  halide_argument_kind_output_buffer = 2,
  halide_buffer_flag_host_dirty = 1,
  halide_buffer_flag_device_dirty = 2,
  halide_error_code_out_of_memory = -11,
  ["halide_filter_metadata_t::VERSION"] = 1,
}
local CONSTANTS = M.constants

--- The signatures of the functions that every runtime has.
M.functions = {
  halide_copy_to_host = "int (void *, struct kiln_halide_buffer_t *)",
  halide_device_sync = "int (void *, struct kiln_halide_buffer_t *)",
  halide_device_free = "int (void *, struct kiln_halide_buffer_t *)",
  halide_error_bad_type = "int (void *, const char *, uint32_t, uint32_t)",
  halide_error_bad_dimensions = "int (void *, const char *, int32_t, int32_t)",
  halide_error_access_out_of_bounds = "int (void *, const char *, int, int, int, int, int)",
  halide_error_constraint_violated = "int (void *, const char *, int, const char *, int)",
}
for suffix, number in pairs { i64 = "int64_t", u64 = "uint64_t", f64 = "double" } do
  local signature = ("int (void *, const char *, %s, %s)"):format(number, number)
  M.functions["halide_error_param_too_small_" .. suffix] = signature
  M.functions["halide_error_param_too_large_" .. suffix] = signature
end

M.cuda_functions = { halide_cuda_device_interface = "const void *(void)" }

local PREFIXES = {
  [CONSTANTS.halide_type_int] = "i",
  [CONSTANTS.halide_type_uint] = "u",
  [CONSTANTS.halide_type_float] = "fp",
  [CONSTANTS.halide_type_bfloat] = "bf",
}

--- Returns kiln's name for one of Halide's types, such as "fp32", or else "handle".
---@param given { code: integer, bits: integer } a halide_type_t
---@return string
function M.type_name(given)
  if given.code == CONSTANTS.halide_type_handle then return "handle" end
  if given.bits == 1 then return "i1" end
  return PREFIXES[given.code] .. given.bits
end

--- Maps kiln's name for a type to Halide's description of it.
M.TYPES = {} ---@type table<string, { code: integer, bits: integer }>
for code, widths in pairs {
  [CONSTANTS.halide_type_int] = { 8, 16, 32, 64 },
  [CONSTANTS.halide_type_uint] = { 1, 8, 16, 32, 64 },
  [CONSTANTS.halide_type_float] = { 16, 32, 64 },
  [CONSTANTS.halide_type_bfloat] = { 16 },
} do
  for _, bits in ipairs(widths) do
    local each = { code = code, bits = bits }
    M.TYPES[M.type_name(each)] = each
  end
end

return M
