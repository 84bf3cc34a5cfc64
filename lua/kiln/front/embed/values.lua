-- Converts values between Lua and a C host. They travel in the wire encoding, and this module
-- handles what wire has no type for: the extensions that core/embed/values.h lists, and objects.
local artifacts = require "kiln.engine.artifacts"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local plain = require "kiln.base.plain"

local M = {}

local NIL = { wire = "nil" }
local ARTIFACT_FIELDS = {
  "key",
  "digest",
  "outcome",
  "log",
  "seconds",
  "not_kept",
  "scratch",
  "group_size",
  "name",
  "backend",
}
local ERROR_FIELDS = { "kind", "message", "command", "log" }

-- Integers and addresses travel as eight bytes, and this union converts them.
local word = ffi.new "union { int64_t integer; uint64_t natural; void *pointer; }" ---@type any

---@param field "integer"|"natural"|"pointer"
---@param bytes string
---@return ffi.cdata*
local function from_bytes(field, bytes)
  ffi.copy(word, bytes, 8)
  return word[field]
end

---@param field "integer"|"pointer"
---@param value ffi.cdata*
---@return string
local function to_bytes(field, value)
  word[field] = value
  return ffi.string(word, 8)
end

--- The functions that make Lua values from the host's extensions, by name. kiln.front.embed.jobs
--- handles the extension "job".
---@type table<string, function>
local REVIVERS = {}
M.REVIVERS = REVIVERS

function REVIVERS.mistake(message)
  errors.raise("usage", "%s", message)
end

--- Only an integer that a Lua number cannot hold comes here.
function REVIVERS.integer(bytes)
  return from_bytes("integer", bytes)
end

function REVIVERS.unsigned(bytes)
  return from_bytes("natural", bytes)
end

function REVIVERS.float(number)
  return ffi.new("float", number)
end

function REVIVERS.double(number)
  return ffi.new("double", number)
end

function REVIVERS.pointer(address)
  return from_bytes("pointer", address)
end

local DL_TENSOR = [[struct {
  void *data; struct { int32_t device_type, device_id; } device; int32_t ndim;
  struct { uint8_t code, bits; uint16_t lanes; } dtype; int64_t *shape, *strides;
  uint64_t byte_offset;
} *]]
local tensor_pointer ---@type ffi.ctype*? DL_TENSOR, which is parsed when it is first needed

function REVIVERS.tensor(address, is_read_only)
  tensor_pointer = tensor_pointer or ffi.typeof(DL_TENSOR)
  local given = ffi.cast(tensor_pointer, from_bytes("pointer", address))
  local tensor = require("kiln.kernel.tensors").new(given)
  tensor.read_only = is_read_only
  tensor.source = nil -- The host's DLTensor need not outlive the message.
  return tensor
end

---@param value any an FFI value
---@return number|table
local function write_cdata(value)
  if ffi.istype("uint64_t", value) and ffi.cast("int64_t", value) < 0 then
    return { wire = "extension", "unsigned", to_bytes("integer", value) }
  end
  if ffi.istype("int64_t", value) or ffi.istype("uint64_t", value) then
    return { wire = "integer", to_bytes("integer", value) }
  end
  local number = tonumber(value)
  if number then return number end
  local has_address, address = pcall(ffi.cast, "void *", value)
  if not has_address then return NIL end
  return { wire = "extension", "pointer", to_bytes("pointer", address) }
end

---@param object table
---@param fields string[]
---@return table
local function pick(object, fields)
  local picked = {}
  for _, field in ipairs(fields) do
    picked[field] = object[field]
  end
  return picked
end

--- Returns what the host sees of one of kiln's objects: the address of a tensor or of a device's
--- object, the main fields of an artifact or an error, and otherwise nil.
---@param object table
---@return any
local function summarise(object)
  if rawget(getmetatable(object), "what") then return object.data or object.handle end
  if errors.is_error(object) then return pick(object, ERROR_FIELDS) end
  if not artifacts.is_artifact(object) then return nil end
  local summary = pick(object, ARTIFACT_FIELDS)
  summary.outputs = object:outputs()
  summary.side_outputs = object.side_outputs
  return summary
end

---@param value any anything but a plain table
---@return any
local function write_leaf(value)
  local kind = type(value)
  if kind == "string" or kind == "number" or kind == "boolean" then return value end
  if kind == "cdata" then return write_cdata(value) end
  if kind == "table" then return M.write(summarise(value)) end
  return NIL
end

--- A table is a list if its keys are 1, 2, 3 and so on, and is otherwise a map.
---@param items table each key, followed by its value
---@return table
local function write_table(items)
  local list = {}
  for i = 1, #items / 2 do
    if items[2 * i - 1] ~= i then
      items.wire = "map"
      return items
    end
    list[i] = items[2 * i]
  end
  return list
end

--- Returns a value in the form that `core.encode_message` takes. A function becomes nil.
---@param value any
---@return any
function M.write(value)
  return plain.fold(value, write_leaf, write_table)
end

--- Does the same for a list of values, any of which may be nil.
---@return table
function M.write_list(...)
  local list = { ... }
  for i = 1, select("#", ...) do
    list[i] = M.write(list[i])
  end
  return list
end

--- This is `tostring`, except that it cannot fail. If it did, the host would never hear that a job
--- had ended.
---@param value any
---@return string
local function text_of(value)
  local _, text = pcall(tostring, value)
  return type(text) == "string" and text or "an error that cannot be shown"
end

--- Returns the four texts of a kiln_error.
---@param failure any whatever was raised
---@return string kind
---@return string message
---@return string command
---@return string log
function M.failure_texts(failure)
  if errors.is_error(failure) then
    local command = text_of(failure.command or "")
    local log = text_of(failure.log or "")
    return text_of(failure.kind), text_of(failure.message), command, log
  end
  local has_message = type(failure) == "table" and type(rawget(failure, "message")) == "string"
  return "script", has_message and failure.message or text_of(failure), "", ""
end

return M
