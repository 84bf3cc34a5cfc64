-- Parses the types in a Triton kernel's signature, and spells them as Triton does.
--
--   type = "none"                                  the argument is None
--        | [ "*" | "*k" ] NAME [ ":" DIVISOR ]     "i32", or "*kfp16:16" for read-only memory
--        | "tensordesc<" NAME "[" SIZE, ... "]>"   a tensor descriptor, with its block's shape
--
-- A divisor promises that an integer or an address is a multiple of it.
local kiln = require "kiln"

local M = {}

---@class kiln.TritonType
---@field text string the type as Triton spells it, with any divisor
---@field form "number"|"pointer"|"descriptor"|"none"
---@field dtype kiln.Dtype the type of the number, or of the elements
---@field read_only? boolean
---@field rank? integer a descriptor's number of dimensions

--- Parses a type that has no divisor.
---@param text string
---@return table
local function parse_bare(text)
  local element, block = text:gsub("%s", ""):match "^tensordesc<([%w_]+)(%[[%d,]+%])>$"
  if element then
    local dtype = kiln.dtype(element)
    local _, rank = block:gsub("%d+", "")
    local spelt = ("tensordesc<%s%s>"):format(dtype.name, block)
    return { text = spelt, form = "descriptor", dtype = dtype, rank = rank }
  end
  local star, name = text:match "^(%*k?)(.*)$"
  if star then
    local dtype = kiln.dtype(name)
    return { text = star .. dtype.name, form = "pointer", dtype = dtype, read_only = star == "*k" }
  end
  local dtype = kiln.dtype(text)
  if dtype.class == "float" and dtype.size == 1 then
    kiln.fail("usage", "triton: only memory can hold %s", dtype.name)
  end
  return { text = dtype.name, form = "number", dtype = dtype, read_only = false }
end

---@param text string
---@return kiln.TritonType
local function parse(text)
  local bare, divisor = text:match "^(.*):(%d+)$"
  local parsed = parse_bare(bare or text)
  if parsed.dtype.part then
    kiln.fail("usage", "Triton has no %s: pass the real and imaginary parts", parsed.dtype.name)
  end
  if not divisor then return parsed end
  local is_integer = parsed.form == "number" and parsed.dtype.class ~= "float"
  local is_power_of_two = math.frexp(tonumber(divisor) or 0) == 0.5
  if not (is_power_of_two and (is_integer or parsed.form == "pointer")) then
    local rule = "a divisor is a power of two, after a pointer or an integer"
    kiln.fail("usage", "triton: '%s' is no type: %s", text, rule)
  end
  parsed.text = parsed.text .. ":" .. divisor
  return parsed
end

local parsed_types = { none = { text = "none", form = "none" } } ---@type table<string, any>

--- Returns a type's description, which callers share and must not change.
---@param text string
---@return kiln.TritonType
function M.parse(text)
  parsed_types[text] = parsed_types[text] or parse(text)
  return parsed_types[text]
end

return M
