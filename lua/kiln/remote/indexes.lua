-- An index: a list of named blobs, as the ActionResult that Bazel's cache protocol has under /ac/.
--
--   ActionResult { OutputFile output_files = 2 }
--   OutputFile   { string path = 1; Digest digest = 2 }
--   Digest       { string hash = 1; int64 size_bytes = 2 }
local M = {}

local VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5
local WIDTHS = { [FIXED64] = 8, [FIXED32] = 4 }

---@class kiln.Blob
---@field path string
---@field hash string its SHA-256, in hexadecimal
---@field size integer

---@param number integer
---@return string
local function varint(number)
  if number < 128 then return string.char(number) end
  return string.char(128 + number % 128) .. varint(math.floor(number / 128))
end

---@param number integer
---@param bytes string
---@return string
local function field(number, bytes)
  return varint(number * 8 + BYTES) .. varint(#bytes) .. bytes
end

---@param blobs kiln.Blob[]
---@return string
function M.encode(blobs)
  local fields = {}
  for i, blob in ipairs(blobs) do
    local size = blob.size > 0 and varint(2 * 8 + VARINT) .. varint(blob.size) or ""
    fields[i] = field(2, field(1, blob.path) .. field(2, field(1, blob.hash) .. size))
  end
  return table.concat(fields)
end

---@param bytes string
---@param at integer
---@return integer value
---@return integer next
local function read_varint(bytes, at)
  local value = 0
  for place = 0, 9 do
    local byte = assert(bytes:byte(at + place))
    value = value + byte % 128 * 128 ^ place
    if byte < 128 then return value, at + place + 1 end
  end
  error "a number does not end"
end

--- Each field's values, by its number. A server may add fields of its own.
---@param bytes string
---@return table<integer, any[]>
local function read_fields(bytes)
  local fields, at = setmetatable({}, { __index = { {}, {} } }), 1
  while at <= #bytes do
    local tag, from = read_varint(bytes, at)
    local number, kind, value = math.floor(tag / 8), tag % 8, nil ---@type integer, integer, any
    if kind == VARINT or kind == BYTES then
      value, from = read_varint(bytes, from)
    end
    local size = kind == BYTES and value or kind == VARINT and 0 or assert(WIDTHS[kind])
    at = from + size
    assert(number > 0 and at <= #bytes + 1)
    fields[number] = rawget(fields, number) or {}
    table.insert(fields[number], kind == VARINT and value or bytes:sub(from, at - 1))
  end
  return fields
end

---@param bytes string
---@return kiln.Blob[]
local function read_blobs(bytes)
  local blobs = {}
  for i, item in ipairs(read_fields(bytes)[2]) do
    local file = read_fields(item)
    local digest = read_fields(file[2][1])
    blobs[i] = { path = file[1][1], hash = digest[1][1], size = digest[2][1] or 0 }
    assert(type(blobs[i].path) == "string" and type(blobs[i].size) == "number")
    assert(#blobs[i].hash == 64 and blobs[i].hash:find "^[0-9a-f]*$")
  end
  return blobs
end

--- Nil if it is not one.
---@param bytes string
---@return kiln.Blob[]?
function M.decode(bytes)
  local ok, blobs = pcall(read_blobs, bytes)
  return ok and blobs or nil
end

return M
