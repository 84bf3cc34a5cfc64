-- Compares the declared parameters of an OpenCL kernel with the types that the driver names.
--
-- For a typedef the driver gives only its name, and for a structure PoCL takes an argument of any
-- size. So each such type gets a probe kernel, whose required block size the driver reports:
--
--   x = 1 + the type's position in NUMBERS, or 1 if it is no number
--   y = 1 + the type's size, or 1 if the type is only pointed to
local M = {}

local SIZES = { char = 1, short = 2, int = 4, long = 8, half = 2, float = 4, double = 8 }
local NUMBERS =
  { "char", "uchar", "short", "ushort", "int", "uint", "long", "ulong", "half", "float", "double" }
local OBJECTS = { sampler_t = true, queue_t = true }

M.PROBE_NAME = "kiln_type_%d_"

local PREAMBLE = [[


#ifdef cl_khr_fp64
#define kiln_is_double_(T) __builtin_types_compatible_p(T, double)
#else
#define kiln_is_double_(T) 0
#endif
]]
local PROBE = [[
#undef %s
__kernel __attribute__((reqd_work_group_size(1%s, 1 + %s, 1))) void %s(void) {}
]]

--- Splits the star off a type's name.
---@param type_name string
---@return string name
---@return boolean is_pointer
function M.split(type_name)
  local name, star = type_name:match "^(.-)%s*(%*?)$"
  return name, star ~= ""
end

--- Gives the signed counterpart of an unsigned integer type. Any other name stays as it is.
---@param name string
---@return string
local function signed(name)
  if SIZES[name:match "^u(.*)"] then return name:sub(2) end
  return name:match "^unsigned (.*)" or name
end

--- Tells whether a type is an OpenCL object, which is passed as a handle.
---@param name string
---@return boolean
local function is_object(name)
  return OBJECTS[name] or name:find "^image%d.*_t$" ~= nil
end

---@param name string
---@return boolean
local function is_aggregate(name)
  local is_vector = SIZES[signed(name):match "^u?(%a+)%d+$"] ~= nil
  return is_vector or name:find "^struct " ~= nil or name:find "^union " ~= nil
end

--- Lists the types among some kernels' parameters that only a probe can explain.
---@param kernels string[][] each a name, and then its parameters' types
---@return string[] names
---@return table<string, boolean> is_passed for each name, whether any kernel takes it by value
function M.unknown(kernels)
  local names = {}
  local is_passed = {}
  for _, words in ipairs(kernels) do
    for i = 2, #words do
      local name, is_pointer = M.split(words[i])
      local is_known = SIZES[signed(name)] or is_object(name) or name == "local"
      if not (is_known or is_pointer and (name == "void" or is_aggregate(name))) then
        if is_passed[name] == nil then names[#names + 1] = name end
        is_passed[name] = is_passed[name] or not is_pointer
      end
    end
  end
  return names, is_passed
end

--- Writes the text to append to a source: a probe kernel for each type.
---@param names string[]
---@param is_passed table<string, boolean> which types are taken by value; others may be incomplete
---@return string
function M.probes(names, is_passed)
  local parts = { PREAMBLE }
  local terms = {}
  for place, number in ipairs(NUMBERS) do
    local test = number == "double" and "kiln_is_double_(@)"
      or ("__builtin_types_compatible_p(@, %s)"):format(number)
    terms[place] = (" + %d * %s"):format(place, test)
    parts[#parts + 1] = ("#undef %s\n"):format(number)
  end
  for i, name in ipairs(names) do
    local sum = table.concat(terms):gsub("@", name)
    local size = is_passed[name] and ("sizeof(%s)"):format(name) or "0"
    parts[#parts + 1] = PROBE:format(name:match "%S*$", sum, size, M.PROBE_NAME:format(i))
  end
  return table.concat(parts)
end

--- Decodes a probe's block size.
---@param block integer[] the probe's x and y
---@return string? meaning a number's name, or else a size such as "8 bytes", if either is known
function M.meaning(block)
  local position, size = block[1] - 1, block[2] - 1
  if NUMBERS[position] then return NUMBERS[position] end
  return size > 0 and ("%d bytes"):format(size) or nil
end

--- Tells whether a declared parameter may stand for a kernel's. An integer may stand for a
--- structure or a vector of its size.
---@param parameter kiln.Parameter
---@param type_name string the kernel's type, as the driver names it
---@param meanings table<string, string> what the probes found, by type
---@return boolean
function M.fits(parameter, type_name, meanings)
  local name, is_pointer = M.split(type_name)
  name = signed(meanings[name] or name)
  if parameter.class == "pointer" and is_object(name) then return true end
  if is_pointer ~= (parameter.class == "pointer") then return false end
  local bytes = not is_pointer and tonumber(name:match "^(%d+) bytes$")
  if bytes then return parameter.size == bytes and parameter.class ~= "float" end
  if is_pointer and SIZES[name] == 1 then return true end -- A char pointer may point to anything.
  local given = not is_pointer and parameter or parameter.target
  if not (given and SIZES[name]) then return true end
  local class = (name == "float" or name == "double") and "float" or "integer"
  return given.class == class and given.size == SIZES[name]
end

return M
