-- Encodes and decodes an index, which is a list of named blobs. An index is stored as the protobuf
-- message that Bazel's cache protocol keeps under /ac/, because some servers parse what is put
-- there and check that its blobs exist. Only these fields are used, so no protobuf library is
-- needed:
--
--   ActionResult { repeated OutputFile output_files = 2; }
--   OutputFile   { string path = 1; Digest digest = 2; }
--   Digest       { string hash = 1; int64 size_bytes = 2; }
--
-- A protobuf field is a varint tag, which is its number times 8 plus its wire type, and then its
-- value. A varint has seven bits in each byte, lowest first, and the top bit marks all but the
-- last.
--
-- bazel-remote hides an ActionResult as soon as it has evicted any blob that the result names. An
-- "indirect" index escapes that check. Each of its files has the digest of the empty blob, which a
-- server always has, and the path blob/HASH/SIZE/PATH.
local M = {}

local ACTION_RESULT = { output_files = 2 }
local OUTPUT_FILE = { path = 1, digest = 2 }
local DIGEST = { hash = 1, size_bytes = 2 }

local VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5 -- the wire types
local WIDTHS = { [FIXED64] = 8, [FIXED32] = 4 }
local VARINT_BYTES_MAX = 10
local HASH_DIGITS = 64

M.EMPTY_HASH = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"

---@class kiln.RemoteBlob
---@field path string its name in the index
---@field hash string its SHA-256, in hexadecimal
---@field size integer

---@param number integer
---@return string
local function varint(number)
  if number < 128 then return string.char(number) end
  return string.char(128 + number % 128) .. varint(math.floor(number / 128))
end

---@param number integer the field's number
---@param bytes string
---@return string
local function bytes_field(number, bytes)
  return varint(number * 8 + BYTES) .. varint(#bytes) .. bytes
end

--- Protobuf leaves out a field whose value is zero.
---@param number integer the field's number
---@param value integer
---@return string
local function integer_field(number, value)
  if value == 0 then return "" end
  return varint(number * 8 + VARINT) .. varint(value)
end

---@param blobs kiln.RemoteBlob[]
---@param is_indirect? boolean
---@return string index
function M.encode(blobs, is_indirect)
  local fields = {}
  for i, blob in ipairs(blobs) do
    if is_indirect then
      local path = ("blob/%s/%d/%s"):format(blob.hash, blob.size, blob.path)
      blob = { path = path, hash = M.EMPTY_HASH, size = 0 }
    end
    local digest = bytes_field(DIGEST.hash, blob.hash)
      .. integer_field(DIGEST.size_bytes, blob.size)
    local file = bytes_field(OUTPUT_FILE.path, blob.path) .. bytes_field(OUTPUT_FILE.digest, digest)
    fields[i] = bytes_field(ACTION_RESULT.output_files, file)
  end
  return table.concat(fields)
end

---@param bytes string
---@param at integer
---@return integer value
---@return integer next the position after the value
local function read_varint(bytes, at)
  local value = 0
  for place = 0, VARINT_BYTES_MAX - 1 do
    local byte = assert(bytes:byte(at + place))
    value = value + byte % 128 * 128 ^ place
    if byte < 128 then return value, at + place + 1 end
  end
  error "a number does not end"
end

---@param bytes string
---@param at integer
---@param wire_type integer
---@return integer|string value
---@return integer next the position after the value
local function read_value(bytes, at, wire_type)
  if wire_type == VARINT then return read_varint(bytes, at) end
  local size = WIDTHS[wire_type]
  if wire_type == BYTES then
    size, at = read_varint(bytes, at)
  end
  assert(size and at + size <= #bytes + 1)
  return bytes:sub(at, at + size - 1), at + size
end

--- Returns the list of each field's values, by the field's number. That includes unknown fields,
--- which a server may add.
---@param bytes string
---@return table<integer, any[]>
local function read_fields(bytes)
  local fields = {}
  local at = 1
  while at <= #bytes do
    local tag, value_at = read_varint(bytes, at)
    local number = math.floor(tag / 8)
    assert(number > 0)
    local value, next_at = read_value(bytes, value_at, tag % 8)
    fields[number] = fields[number] or {}
    table.insert(fields[number], value)
    at = next_at
  end
  return fields
end

---@param fields table<integer, any[]>
---@param number integer
---@return any
local function first_value(fields, number)
  return fields[number] and fields[number][1]
end

--- Raises an error if the bytes are malformed.
---@param bytes string
---@return kiln.RemoteBlob[]
local function read_blobs(bytes)
  local blobs = {}
  for i, item in ipairs(read_fields(bytes)[ACTION_RESULT.output_files] or {}) do
    local file = read_fields(item)
    local digest = read_fields(first_value(file, OUTPUT_FILE.digest))
    local blob = {
      path = first_value(file, OUTPUT_FILE.path),
      hash = first_value(digest, DIGEST.hash),
      size = first_value(digest, DIGEST.size_bytes) or 0,
    }
    assert(type(blob.path) == "string" and type(blob.size) == "number")
    local hash, size, path = blob.path:match "^blob/(%x+)/(%d+)/(.*)$"
    if hash then blob = { path = path, hash = hash, size = tonumber(size) } end
    assert(#blob.hash == HASH_DIGITS and blob.hash:find "^[0-9a-f]*$")
    blobs[i] = blob
  end
  return blobs
end

--- Returns nil if the bytes are not an index.
---@param bytes string
---@return kiln.RemoteBlob[]?
function M.decode(bytes)
  local ok, blobs = pcall(read_blobs, bytes)
  return ok and blobs or nil
end

return M
