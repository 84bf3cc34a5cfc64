-- The types of an OpenCL kernel's parameters, as a driver names them.
local M = {}

local SIZES = { char = 1, short = 2, int = 4, long = 8, half = 2, float = 4, double = 8 }
local NUMBERS =
  { "char", "uchar", "short", "ushort", "int", "uint", "long", "ulong", "half", "float", "double" }
local OBJECTS = { sampler_t = true, queue_t = true }

M.PROBE_NAME = "kiln_type_%d_"

-- A driver gives a typedef's own name, and PoCL takes an argument of any size for a structure. So
-- a kernel for each type tells which number it is, and its size, through its block size.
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

--- A type's name without its star, and whether it had one.
---@param type_name string
---@return string
---@return boolean
function M.split(type_name)
  local name, star = type_name:match "^(.-)%s*(%*?)$"
  return name, star ~= ""
end

---@param name string
---@return string # its signed counterpart, if it is an unsigned integer
local function signed(name)
  return name:match "^unsigned (.*)" or SIZES[name:match "^u(.*)"] and name:sub(2) or name
end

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

--- The types among some kernels' parameters that only the compiler can explain.
---@param kernels string[][] each a name, and then its parameters' types
---@return string[] names
---@return table<string, boolean> is_passed for each, whether by value
function M.unknown(kernels)
  local names, is_passed = {}, {}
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

--- Text to follow a source: a kernel for each name, whose block size `meaning` explains.
---@param names string[]
---@param is_passed table<string, boolean> the others may be incomplete, and so have no size
---@return string
function M.probes(names, is_passed)
  local parts, terms = { PREAMBLE }, {}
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

--- A number's name, or else a size such as "8 bytes"; or nothing, for what is only pointed to.
---@param block integer[] a probe's
---@return string?
function M.meaning(block)
  return NUMBERS[block[1] - 1] or block[2] > 1 and ("%d bytes"):format(block[2] - 1) or nil
end

--- Whether a declared parameter may stand for a kernel's. An integer may for a structure or a
--- vector of its size.
---@param parameter kiln.Parameter
---@param type_name string
---@param meanings table<string, string>
---@return boolean
function M.fits(parameter, type_name, meanings)
  local name, is_pointer = M.split(type_name)
  name = signed(meanings[name] or name)
  if parameter.class == "pointer" and is_object(name) then return true end
  if is_pointer ~= (parameter.class == "pointer") then return false end
  local bytes = not is_pointer and tonumber(name:match "^(%d+) bytes$")
  if bytes then return parameter.size == bytes and parameter.class ~= "float" end
  local given = not is_pointer and parameter or SIZES[name] ~= 1 and parameter.target
  local class = (name == "float" or name == "double") and "float" or "integer"
  return not (given and SIZES[name]) or (given.class == class and given.size == SIZES[name])
end

return M
