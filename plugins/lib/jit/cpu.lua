-- kiln.jit for C and C++: the grid's programs are spread over OpenMP's threads.
local ffi = require "ffi"
local kiln = require "kiln"
local text = require "kiln.plugins.lib.jit.text"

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

-- A lone program is spared OpenMP, which costs a hundred calls even when it starts no thread.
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

-- An exception that left a parallel region would end the process.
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

---@param language string
---@return kiln.JitDialect
local function dialect_of(language)
  return {
    types = { i1 = language == "c" and "_Bool" or "bool", fp16 = "_Float16" },
    prelude = PRELUDE,
    aligned = "NAME = (TYPE)__builtin_assume_aligned(NAME, 16);",
    multiple = "NAME &= ~(TYPE)15;",
  }
end

---@param language string
---@param variant kiln.JitVariant
---@return table
function M.request(language, variant)
  local dialect, passed = dialect_of(language), text.passed(variant)
  local parts = setmetatable({
    name = variant.name,
    fields = text.join(passed, " ", function(parameter, i)
      return ("%s kiln_%d;"):format(text.type_of(dialect, parameter), i)
    end),
    arguments = text.join(passed, "", function(_, i)
      return ", kiln_a->kiln_" .. i
    end),
  }, { __index = PARTS[language] })
  local head = ("static inline void kiln_body_%s(const struct kiln_grid kiln_at"):format(parts.name)
  local request = text.request(dialect, variant, head, (ENTRY:gsub("%$(%l+)", parts)))
  request.functions, request.openmp =
    { ["kiln_run_" .. variant.name] = "void (void *)" }, request.openmp ~= false
  return request
end

local LAUNCH = [[
local run, values, refuse = ...
return function(_, launch%s)
  local x, y, z = launch.grid[1], launch.grid[2], launch.grid[3]
  if launch.stream or launch.device or x * y * z >= 2 ^ 62 then refuse(launch) end
  values.x, values.y, values.z = x, y, z
  %s
  run(values)
end]]

---@param launch kiln.Launch
local function refuse(launch)
  local is_placed = launch.stream or launch.device
  kiln.fail(
    "usage",
    is_placed and "a kernel for the CPU takes no stream or device"
      or "this grid has too many programs"
  )
end

local structures = {} ---@type table<string, ffi.ctype*> The FFI never frees a type.

--- The arguments go in a structure, since the FFI passes only so many.
---@param artifact kiln.Artifact
---@param variant kiln.JitVariant
---@return table
function M.load(artifact, variant)
  local passed = text.passed(variant)
  local fields = text.join(passed, " ", function(parameter, i)
    local name, is_pointer = text.element(parameter.type)
    return ("%s a%d;"):format(is_pointer and "void *" or kiln.dtype(name).c, i)
  end)
  structures[fields] = structures[fields]
    or ffi.typeof("struct { int64_t x, y, z; " .. fields .. " }")
  local names = text.join(passed, "", function(_, i)
    return ", a" .. i
  end)
  local chunk =
    assert(loadstring(LAUNCH:format(names, (names:gsub(", (%w+)", "values.%1 = %1 "))), "=launch"))
  return {
    launch = chunk(artifact:load()["kiln_run_" .. variant.name], structures[fields](), refuse),
  }
end

return M
