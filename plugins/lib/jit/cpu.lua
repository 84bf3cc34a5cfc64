-- Opens C and C++ to kiln.jit. The kernel's body becomes a function of one program, and an exported
-- function spreads the grid's programs over OpenMP's threads. The grid and the arguments reach that
-- function in one structure, since the FFI can pass only so many arguments.
local ffi = require "ffi"
local kiln = require "kiln"
local text = require "kiln.plugins.lib.jit.text"

local codegen = kiln.util.codegen

local M = {}

local PRELUDE = [[
struct kiln_grid { long kiln_id[3], kiln_size[3]; };
#define program_id(axis) (kiln_at.kiln_id[axis])
#define num_programs(axis) (kiln_at.kiln_size[axis])
#define thread_id(axis) 0L
#define num_threads(axis) 1L
#define sync_threads() ((void)0)
#define kiln_infinity __builtin_inf()
#define kiln_helper static inline
#define kiln_global
#define kiln_shared]]

-- This follows the body. A grid of one program skips OpenMP, which costs as much as a hundred calls
-- even when it starts no thread.
local ENTRY = [[
$includes
struct kiln_arguments { long size[3]; $fields };
static inline void kiln_call(const struct kiln_arguments *kiln_a,
                             long kiln_x, long kiln_y, long kiln_z) {
  const struct kiln_grid kiln_at = {{kiln_x, kiln_y, kiln_z},
                                    {kiln_a->size[0], kiln_a->size[1], kiln_a->size[2]}};
  kiln_body_$name(kiln_at$arguments);
}
static __attribute__((noinline)) void kiln_spread(const struct kiln_arguments kiln_a) {
  $before
#pragma omp parallel for collapse(3) schedule(static) firstprivate(kiln_a)
  for (long kiln_z = 0; kiln_z < kiln_a.size[2]; kiln_z++)
    for (long kiln_y = 0; kiln_y < kiln_a.size[1]; kiln_y++)
      for (long kiln_x = 0; kiln_x < kiln_a.size[0]; kiln_x++)
        $try{ kiln_call(&kiln_a, kiln_x, kiln_y, kiln_z); }$catch
  $after
}
$linkage __attribute__((visibility("default")))
void kiln_run_$name(const struct kiln_arguments *kiln_a) {
  if (kiln_a->size[0] * kiln_a->size[1] * kiln_a->size[2] == 1) kiln_call(kiln_a, 0, 0, 0);
  else kiln_spread(*kiln_a);
}
]]

-- These parts of ENTRY depend on the language. An exception that left a parallel region would end
-- the process, so C++ catches it and throws it again afterwards.
local PARTS = {
  c = { includes = "", linkage = "", before = "", try = "", catch = "", after = "" },
  ["c++"] = {
    includes = "#include <exception>",
    linkage = 'extern "C"',
    before = "std::exception_ptr kiln_thrown;",
    try = "try ",
    catch = " catch (...) {\n#pragma omp critical\nkiln_thrown = std::current_exception(); }",
    after = "if (kiln_thrown) std::rethrow_exception(kiln_thrown);",
  },
}

-- This is for a C body that is compiled as C++.
PARTS["c as c++"] = setmetatable({ linkage = 'extern "C"' }, { __index = PARTS.c })
local C_KEYWORDS = "#define restrict __restrict\n#define _Bool bool\n"

local C_COMPLEX = [[
#include <complex.h>
#define kiln_complex(re, im) __builtin_complex((double)(re), (double)(im))
]]
local CPP_COMPLEX = "#include <complex>\n#define kiln_complex std::complex<double>\n"

-- Few compilers have a bf16 of their own. This one computes as a float, and rounds to even when it
-- is assigned to.
local BFLOAT = [[
struct kiln_bf16 {
  unsigned short bits;
  kiln_bf16() = default;
  template <class T> kiln_bf16(T value) {
    float number = (float)value;
    unsigned word;
    __builtin_memcpy(&word, &number, 4);
    bits = number != number ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  operator float() const {
    unsigned word = (unsigned)bits << 16;
    float number;
    __builtin_memcpy(&number, &word, 4);
    return number;
  }
  template <class T> kiln_bf16 &operator+=(T other) { return *this = (float)*this + other; }
  template <class T> kiln_bf16 &operator-=(T other) { return *this = (float)*this - other; }
  template <class T> kiln_bf16 &operator*=(T other) { return *this = (float)*this * other; }
  template <class T> kiln_bf16 &operator/=(T other) { return *this = (float)*this / other; }
};
]]

---@param language string a key of PARTS
---@return kiln.JitSyntax
local function syntax_of(language)
  local is_cpp = language == "c++"
  local complex = is_cpp and "std::complex<%s>" or "%s _Complex"
  return {
    types = {
      i1 = language == "c" and "_Bool" or "bool",
      fp16 = "_Float16",
      complex64 = complex:format "float",
      complex128 = complex:format "double",
    },
    complex = is_cpp and CPP_COMPLEX or C_COMPLEX,
    prelude = PRELUDE,
    aligned = "NAME = (TYPE)__builtin_assume_aligned(NAME, 16);",
    multiple = "NAME &= ~(TYPE)15;",
  }
end

---@param language string a key of PARTS
---@param syntax kiln.JitSyntax
---@param variant kiln.JitVariant
---@return table
local function request_in(language, syntax, variant)
  local passed = text.passed(variant)
  local parts = setmetatable({
    name = variant.name,
    fields = text.join(passed, " ", function(parameter, i)
      return ("%s kiln_%d;"):format(text.type_of(syntax, parameter), i)
    end),
    arguments = codegen.each(#passed, ", kiln_a->kiln_@", ""),
  }, { __index = PARTS[language] })
  local head = ("static inline void kiln_body_%s(const struct kiln_grid kiln_at"):format(parts.name)
  local request = text.request(syntax, variant, head, codegen.fill(ENTRY, parts))
  request.functions = { ["kiln_run_" .. variant.name] = "void (void *)" }
  request.openmp = request.openmp ~= false
  return request
end

--- Returns the request for a variant.
---@param language string "c" or "c++"
---@param variant kiln.JitVariant
---@param is_tcc boolean whether the compiler is tcc, which has no OpenMP and few of gcc's built-ins
---@return table
function M.request(language, variant, is_tcc)
  local syntax = syntax_of(language)
  if is_tcc then
    syntax.aligned = ""
    syntax.prelude = PRELUDE:gsub("__builtin_inf%(%)", "(1e308 * 10)")
  end
  local request = request_in(language, syntax, variant)
  if is_tcc then request.openmp = variant.request.openmp end
  return request
end

--- Returns a request in which bf16 has arithmetic, or nil if the variant has no bf16. That takes
--- C++, which not every C body is. So the plain request comes first, and a body that only moves
--- bf16 or uses its bits stays in its own language.
---@param language string "c" or "c++"
---@param variant kiln.JitVariant
---@return table? request
---@return string? backend
function M.fallback(language, variant)
  local types = text.join(variant.parameters, " ", function(parameter)
    return parameter.type or ""
  end)
  if not types:find "bf16" then return nil end
  local is_c = language == "c"
  if is_c then language = "c as c++" end
  local syntax = syntax_of(language)
  syntax.types.bf16 = "struct kiln_bf16"
  syntax.headers = { bf16 = (is_c and C_KEYWORDS or "") .. BFLOAT }
  local request = request_in(language, syntax, variant)
  if is_c then
    request.std = nil
    request.flags = { request.flags, "-fpermissive", "-fno-exceptions" }
    request.libs = { request.libs, "m" }
  end
  return request, "cpp"
end

local LAUNCH = [[
local run, values, reject = ...
return function(_, launch$parameters)
  local x, y, z = launch.grid[1], launch.grid[2], launch.grid[3]
  if launch.stream or launch.device or x * y * z >= 2 ^ 62 then reject(launch) end
  values.x, values.y, values.z = x, y, z
  $stores
  run(values)
end]]

--- Raises the error for a launch that LAUNCH has found wrong.
---@param launch kiln.Launch
local function reject(launch)
  if launch.stream or launch.device then
    kiln.fail("usage", "a kernel for the CPU takes no stream or device")
  end
  kiln.fail("usage", "this grid has too many programs")
end

-- The FFI never frees a type, so variants with the same fields share one.
local structures = {} ---@type table<string, ffi.ctype*>

--- Returns the object that launches a variant.
---@param artifact kiln.Artifact
---@param variant kiln.JitVariant
---@return table
function M.load(artifact, variant)
  local passed = text.passed(variant)
  local fields = text.join(passed, " ", function(parameter, i)
    return ("%s a%d;"):format(text.ffi_type(parameter), i)
  end)
  structures[fields] = structures[fields]
    or ffi.typeof("struct { int64_t x, y, z; " .. fields .. " }")
  local chunk = codegen.compile("launch", LAUNCH, {
    parameters = codegen.each(#passed, ", a@", ""),
    stores = codegen.each(#passed, "values.a@ = a@"),
  })
  local name = "kiln_run_" .. variant.name
  local library = artifact:load()
  local values = structures[fields]()
  local function native()
    local types = {}
    for i, parameter in ipairs(passed) do
      types[i] = text.ffi_type(parameter)
    end
    return { name = name, address = kiln.address(library, name), values = values, types = types }
  end
  return { launch = chunk(library[name], values, reject), native = native }
end

return M
