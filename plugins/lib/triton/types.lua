-- The types in a Triton signature, such as "i32", "*kfp16:16" and "tensordesc<fp16[64,64]>".
local kiln = require "kiln"

local M = {}

---@class kiln.TritonType
---@field text string as Triton spells it, with any divisor
---@field form "number"|"pointer"|"descriptor"|"none"
---@field dtype kiln.Dtype of the number, or of the elements
---@field read_only? boolean
---@field rank? integer of a descriptor

---@param text string
---@return table
local function parse_bare(text)
  local element, block = text:gsub("%s", ""):match "^tensordesc<([%w_]+)(%[[%d,]+%])>$"
  if element then
    local dtype, rank = kiln.dtype(element), select(2, block:gsub("%d+", ""))
    text = ("tensordesc<%s%s>"):format(dtype.name, block)
    return { text = text, form = "descriptor", dtype = dtype, rank = rank }
  end
  local star, constant, name = text:match "^(%*?)(k?)(.*)$"
  local dtype = kiln.dtype(star == "" and text or name)
  if star == "" and dtype.class == "float" and dtype.size == 1 then
    kiln.fail("usage", "triton: only memory can hold %s", dtype.name)
  end
  return {
    text = star .. constant .. dtype.name,
    form = star == "" and "number" or "pointer",
    dtype = dtype,
    read_only = constant == "k",
  }
end

---@param text string
---@return kiln.TritonType
local function parse(text)
  local bare, divisor = text:match "^(.*):(%d+)$"
  local parsed = parse_bare(bare or text)
  if not divisor then return parsed end
  local is_whole = parsed.form == "number" and parsed.dtype.class ~= "float"
  if not (is_whole or parsed.form == "pointer") or math.frexp(tonumber(divisor) or 0) ~= 0.5 then
    local rule = "a divisor is a power of two, after a pointer or an integer"
    kiln.fail("usage", "triton: '%s' is no type: %s", text, rule)
  end
  parsed.text = parsed.text .. ":" .. divisor
  return parsed
end

local known = { none = { text = "none", form = "none" } } ---@type table<string, any>

---@param text string
---@return kiln.TritonType
function M.parse(text)
  known[text] = known[text] or parse(text)
  return known[text]
end

return M
