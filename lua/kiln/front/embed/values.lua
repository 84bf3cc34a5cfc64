-- Converts values between Lua and a C host. They travel in the wire encoding, and this module
-- handles what wire has no type for: the extensions that core/embed/values.h lists, and objects.
local artifacts = require "kiln.engine.artifacts"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local link = require "kiln.front.embed.link"
local plain = require "kiln.base.plain"

local M = {}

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

-- The FFI would parse a type's name at each use.
local INT64, UINT64 = ffi.typeof "int64_t", ffi.typeof "uint64_t"
local FLOAT, DOUBLE = ffi.typeof "float", ffi.typeof "double"
local POINTER = ffi.typeof "void *"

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
  return FLOAT(number)
end

function REVIVERS.double(number)
  return DOUBLE(number)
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
  return require("kiln.kernel.tensors").of_dl_tensor(given, is_read_only)
end

--- Gives what a host is to see of a value: plain data, or else nil and an encoding.
---@alias kiln.HostReplacer fun(value: any): any, string?

---@type kiln.HostReplacer
local function replace_cdata(value)
  local item
  if ffi.istype(UINT64, value) and ffi.cast(INT64, value) < 0 then
    item = { wire = "extension", "unsigned", to_bytes("integer", value) }
  elseif ffi.istype(INT64, value) or ffi.istype(UINT64, value) then
    item = { wire = "integer", to_bytes("integer", value) }
  elseif tonumber(value) then
    return tonumber(value)
  else
    local has_address, address = pcall(ffi.cast, POINTER, value)
    if not has_address then return nil end
    item = { wire = "extension", "pointer", to_bytes("pointer", address) }
  end
  return nil, core.encode_message { item }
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

--- Gives what a C host sees of a value that is not plain data. A function becomes nil.
---@type kiln.HostReplacer
function M.replace(value)
  if type(value) == "table" then value = summarise(value) end
  if type(value) == "cdata" then return replace_cdata(value) end
  return value
end

--- Returns the wire encoding of a value. A table is a list if its keys are 1, 2, 3 and so on, and
--- is otherwise a map.
---@param value any
---@param replace? kiln.HostReplacer is given each part that is not plain data, and each number that
---is beyond 2^53; by default, `M.replace`
---@param tables? table<table, any> has as its keys the plain tables that `replace` is given too
---@return string
function M.encode(value, replace, tables)
  local encoded = link.encode(value, replace or M.replace, tables)
  if encoded then return encoded end
  plain.map(value, type) -- This raises an error that says what is wrong.
  return errors.raise("usage", "an object's fields are not plain data")
end

--- Returns a result as a kiln__ending has it.
---@param value any
---@return kiln.HostForm
---@return string bytes
function M.ending(value)
  if type(value) == "string" then return link.TEXT, value end
  return link.ENCODED, M.encode(value)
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

--- Returns an error as a kiln__ending has it.
---@param failure any whatever was raised
---@return kiln.HostForm
---@return string bytes
function M.failed_ending(failure)
  return link.FAILURE, core.encode { M.failure_texts(failure) }
end

return M
