-- Defines the records in a bundle, and encodes and decodes them. A record is plain data in the wire
-- encoding, so the names of its fields are a stored format. A bundle comes from outside, so each
-- record is checked against its schema as it is decoded.
local core = require "kiln.base.core"
local guards = require "kiln.base.guards"
local plain = require "kiln.base.plain"

local M = {}

local DIGEST_SIZE = 16

--- The fields that every record has.
---@class kiln.BundleRecord
---@field slot string of the records that have the same keys and slot, a bundle keeps the latest
---@field recorded number when it was recorded, in seconds since 1970
---@field members string[] the names of the files that it needs

--- A copy of a cache entry.
---@class kiln.BundledEntry
---@field key string the plan's key
---@field digest string the digest of the outputs
---@field log string what the steps printed
---@field seconds number how long it took to build
---@field outputs string[][] a name and a digest for each output
---@field tree { path: string, member: string?, is_program: boolean? }[] every file and folder of
---the outputs; a folder has no member, and comes before what is in it
---@field record string the entry as the cache encoded it, for `kiln bundle import`
---@field facts string[] the members that hold its manifests, also for that command

---@class kiln.BundledRequest: kiln.BundleRecord
---@field backend string
---@field name? string
---@field parts table<string, kiln.RequestPart> its options and settings, for explaining a miss
---@field place string the path of its source file, or else of its folder
---@field near string the same path, relative to the caller's folder
---@field roots? string[] as in a kiln.CapturedRequest; the first release recorded none
---@field needs kiln.Needs
---@field amendments table<string, any> the edits that planning made to the request
---@field handed { backend: string, request: table }[] the requests that it was handed over as
---@field links table<string, string> the path of each artifact that it is linked to, by digest
---@field sources string the member that holds its list of kiln.BundledSource
---@field entries kiln.BundledEntry[] its result, and then the artifacts that its plan asked for
---@field refusal? string the compile error, if it has no result

---@class kiln.BundledMemo: kiln.BundleRecord
---@field key string
---@field log string its guard, encoded
---@field seconds number how long it took to compute
---@field text string its value, encoded

---@class kiln.BundledWinner: kiln.BundleRecord
---@field winner kiln.Winner

--- A schema is the name of a Lua type, followed by "?" if the value may be absent; or a table with
--- a schema for each field; or a predicate. A table may have other fields, from a later release.
---@alias kiln.RecordSchema string|table|fun(value: any): any

---@param value any
---@param schema kiln.RecordSchema
---@return boolean
local function fits(value, schema)
  if type(schema) == "function" then return schema(value) and true or false end
  if type(schema) == "string" then
    if value == nil then return schema:sub(-1) == "?" end
    local is_nan = value ~= value
    return type(value) == schema:match "%a+" and not is_nan
  end
  if type(value) ~= "table" then return false end
  for field, inner in pairs(schema) do
    if not fits(value[field], inner) then return false end
  end
  return true
end

--- Makes the schema of a table whose keys have one type, and whose values have one schema.
---@param key_type type
---@param schema kiln.RecordSchema
---@return kiln.RecordSchema
local function map(key_type, schema)
  return function(value)
    if type(value) ~= "table" then return false end
    for key, item in pairs(value) do
      if type(key) ~= key_type or not fits(item, schema) then return false end
    end
    return true
  end
end

--- Makes the schema of a list with no gaps.
---@param schema kiln.RecordSchema that of each item
---@return kiln.RecordSchema
local function list(schema)
  return function(value)
    if not fits(value, map("number", schema)) then return false end
    for index, key in ipairs(plain.sorted_keys(value)) do
      if index ~= key then return false end
    end
    return true
  end
end

---@param schema kiln.RecordSchema
---@return kiln.RecordSchema
local function optional(schema)
  return function(value)
    return value == nil or fits(value, schema)
  end
end

---@param value any
---@return boolean
local function is_digest(value)
  return type(value) == "string" and #value == DIGEST_SIZE
end

---@param value any
---@return boolean
local function is_hex_digest(value)
  return type(value) == "string" and #value == 2 * DIGEST_SIZE and not value:find "%X"
end

--- Tells whether a path stays inside its folder: it is relative, and no name in it is "", "." or
--- "..".
---@param path any
---@return boolean
local function is_inner_path(path)
  return type(path) == "string" and not path:find "%z" and not ("/" .. path .. "/"):find "/%.?%.?/"
end

---@param output any
---@return boolean
local function is_output(output)
  return fits(output, { is_inner_path, is_digest }) and #output == 2
end

---@param bytes string
---@return any
local function decode_plain(bytes)
  return plain.restore(core.decode(bytes)[1])
end

local GUARD = map("string", function(conditions)
  return type(conditions) == "number" or guards.are_tests(conditions)
end)

---@param bytes any
---@return boolean
local function is_encoded_guard(bytes)
  return fits(decode_plain(bytes), GUARD)
end

local ENTRY = {
  key = is_digest,
  digest = is_digest,
  log = "string",
  seconds = "number",
  outputs = list(is_output),
  tree = list { path = is_inner_path, member = "string?", is_program = "boolean?" },
  record = "string",
  facts = list "string",
}

local WINNER = {
  key = is_hex_digest,
  name = "string",
  problem = "string",
  device = "string",
  winner = "string",
  parameters = "table?",
  seconds = "number?",
  pinned = "boolean?",
  portable_uses = "table?",
  code = "string?",
  grouped_code = "string?",
  check = "string?",
  search = "string?",
  tried_on = "table?",
}

local COMMON = { slot = "string", recorded = "number", members = list "string" }

local SCHEMAS = {
  requests = {
    backend = "string",
    name = "string?",
    parts = map("string", { digest = "string", shown = "string?", lines = "string?" }),
    place = "string",
    near = "string",
    roots = optional(list "string"),
    needs = { arch = "string?", features = list "string", targets = map("string", "string") },
    amendments = "table",
    handed = list { backend = "string", request = "table" },
    links = map("string", "string"),
    sources = "string",
    entries = list(ENTRY),
    refusal = "string?",
  },
  memos = { key = is_digest, log = is_encoded_guard, seconds = "number", text = "string" },
  winners = { winner = WINNER },
  misses = { backend = "string", name = "string?", request = "table", texts = "table" },
  sources = list {
    root = "number",
    path = "string",
    digest = "string",
    rest = "string?",
    names = "table?",
    code = "string?",
  },
}

--- The kinds of record that a bundle may have.
M.KINDS = { "requests", "memos", "winners", "misses" }

--- The fields of a kiln.Winner that a bundle keeps.
M.WINNER_FIELDS = plain.sorted_keys(WINNER)

---@param value table a record, or a list of sources
---@return string
function M.encode(value)
  return core.encode { plain.canonical(value) }
end

--- Does the work of `decode`, but may also raise an error for malformed bytes.
---@param kind string
---@param bytes string
---@return any
local function decode_and_check(kind, bytes)
  local value = decode_plain(bytes)
  if not fits(value, SCHEMAS[kind]) then return nil end
  if kind ~= "sources" and not fits(value, COMMON) then return nil end
  if kind == "requests" and not (value.entries[1] or value.refusal) then return nil end
  return value
end

--- Decodes a member, and checks it against its schema.
---@param kind string one of KINDS, or "sources" for a request's list of sources
---@param bytes string
---@return any value nil if the member is malformed
function M.decode(kind, bytes)
  local ok, value = pcall(decode_and_check, kind, bytes)
  return ok and value or nil
end

return M
