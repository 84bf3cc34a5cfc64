-- The host's values, as core/embed/values.h lays them out, to and from Lua's.
local artifacts = require "kiln.engine.artifacts"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local plain = require "kiln.base.plain"

local M = {}

local MISTAKE, NIL, BOOLEAN, INTEGER, POINTER, LIST, TABLE, TENSOR, JOB = -1, 0, 1, 2, 5, 6, 7, 8, 9
local FLOAT, UNSIGNED = 10, 11
local DEPTH_MAX = 30
local ARTIFACT_FIELDS =
  { "key", "digest", "outcome", "log", "seconds", "not_kept", "name", "backend" }
local ERROR_FIELDS = { "kind", "message", "command", "log" }

local word = ffi.new "union { int64_t integer; void *pointer; }" ---@type any
local DLTensor ---@type ffi.ctype*?

---@param bytes string
---@return any
local function word_of(bytes)
  ffi.copy(word, bytes, 8)
  return word
end

---@param field string
---@param value any
---@return string
local function bytes_of(field, value)
  word[field] = value
  return ffi.string(word, 8)
end

local READERS = {} ---@type table<integer, fun(item: any[], future_of: function): any>

READERS[MISTAKE] = function(item)
  errors.raise("usage", "%s", item[2])
end

READERS[NIL] = function() end

READERS[BOOLEAN] = function(item)
  return item[2] == 1
end

READERS[INTEGER] = function(item)
  local integer = word_of(item[2]).integer
  return integer > -2 ^ 53 and integer < 2 ^ 53 and tonumber(integer) or integer
end

READERS[UNSIGNED] = function(item)
  return ffi.cast("uint64_t", word_of(item[2]).integer)
end

READERS[FLOAT] = function(item)
  return ffi.new(item[3] == 1 and "float" or "double", item[2])
end

READERS[POINTER] = function(item)
  return word_of(item[2]).pointer
end

READERS[TENSOR] = function(item)
  DLTensor = DLTensor
    or ffi.typeof [[struct {
      void *data; struct { int32_t device_type, device_id; } device; int32_t ndim;
      struct { uint8_t code, bits; uint16_t lanes; } dtype; int64_t *shape, *strides;
      uint64_t byte_offset;
    } *]]
  local tensor = require("kiln.kernel.tensors").new(ffi.cast(DLTensor, word_of(item[2]).pointer))
  tensor.read_only, tensor.source = item[3] == 1, nil
  return tensor
end

READERS[JOB] = function(item, future_of)
  return future_of(item[2])
end

READERS[LIST] = function(item, future_of)
  local list = {}
  for i = 2, #item do
    list[i - 1] = M.read(item[i], future_of)
  end
  return list
end

READERS[TABLE] = function(item, future_of)
  local map = {}
  for i = 2, #item, 2 do
    local key = M.read(item[i], future_of)
    if type(key) == "nil" or key ~= key then
      errors.raise("usage", "a table's key is nil or NaN")
    end
    map[key] = M.read(item[i + 1], future_of)
  end
  return map
end

---@param item any as core.decode gives it
---@param future_of fun(id: number): kiln.Future
---@return any
function M.read(item, future_of)
  if type(item) ~= "table" then return item end
  return (READERS[item[1]](item, future_of))
end

---@param value any
---@return any
local function of_cdata(value)
  local is_wide = ffi.istype("int64_t", value) or ffi.istype("uint64_t", value)
  local is_beyond = is_wide and value > 0 and ffi.cast("int64_t", value) < 0
  if is_wide then return { is_beyond and UNSIGNED or INTEGER, bytes_of("integer", value) } end
  local has_address, address = pcall(ffi.cast, "void *", value)
  return tonumber(value) or has_address and { POINTER, bytes_of("pointer", address) } or { NIL }
end

--- What the host sees of one of kiln's objects.
---@param value table
---@return any
local function outline(value)
  if getmetatable(value) and rawget(getmetatable(value), "what") then
    return value.data or value.handle
  end
  local fields = artifacts.is_artifact(value) and ARTIFACT_FIELDS
    or errors.is_error(value) and ERROR_FIELDS
  if not fields then return nil end
  local picked = { outputs = fields == ARTIFACT_FIELDS and value:outputs() or nil }
  for _, field in ipairs(fields) do
    picked[field] = value[field]
  end
  return picked
end

---@param value table
---@param depth integer
---@return table
local function of_table(value, depth)
  if depth > DEPTH_MAX then
    errors.raise("limit", "a table holds itself, or is more than %d deep", DEPTH_MAX)
  end
  local keys = plain.sorted_keys(value)
  local is_list = keys[1] == nil or keys[1] == 1 and keys[#keys] == #keys and #value == #keys
  local item = { is_list and LIST or TABLE }
  for _, key in ipairs(keys) do
    item[#item + 1] = not is_list and M.write(key) or nil
    item[#item + 1] = M.write(value[key], depth + 1)
  end
  return item
end

---@param value any
---@param depth? integer
---@return any for core.encode
function M.write(value, depth)
  local kind = type(value)
  if kind == "string" or kind == "number" then return value end
  if kind == "boolean" then return { BOOLEAN, value and 1 or 0 } end
  if kind == "cdata" then return of_cdata(value) end
  if kind ~= "table" then return { NIL } end
  if plain.is_object(value) then return M.write(outline(value), depth) end
  return of_table(value, depth or 0)
end

---@return table
function M.write_list(...)
  local item, list = { LIST }, { ... }
  for i = 1, select("#", ...) do
    item[i + 1] = M.write(list[i])
  end
  return item
end

--- It cannot fail, or the host would never hear that a job had ended.
---@param value any
---@return string
local function text_of(value)
  local _, text = pcall(tostring, value)
  return type(text) == "string" and text or "an error that cannot be shown"
end

---@param failure any
---@return string kind
---@return string message
---@return string command
---@return string log
function M.failure_texts(failure)
  if errors.is_error(failure) then
    local command, log = text_of(failure.command or ""), text_of(failure.log or "")
    return text_of(failure.kind), text_of(failure.message), command, log
  end
  local is_described = type(failure) == "table" and type(rawget(failure, "message")) == "string"
  return "script", is_described and failure.message or text_of(failure), "", ""
end

return M
