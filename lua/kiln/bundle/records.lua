-- The records in a bundle, and the check that one from outside has their shape.
local core = require "kiln.base.core"
local guards = require "kiln.base.guards"
local plain = require "kiln.base.plain"

local M = {}

---@class kiln.BundleRecord
---@field slot string of the records with a key and a slot, a bundle keeps the last recorded
---@field recorded number seconds since 1970
---@field members string[] the files that it refers to

--- An entry of a cache.
---@class kiln.SealedEntry
---@field key string
---@field digest string
---@field log string
---@field seconds number
---@field outputs string[][] names and digests
---@field tree { path: string, member: string?, is_program: boolean? }[] a folder has no member
---@field record string as the cache had it
---@field facts string[] members, each a set

---@class kiln.SealedRequest: kiln.BundleRecord
---@field backend string
---@field name? string
---@field parts table<string, kiln.RequestPart>
---@field place string the path of its file, or else of its folder
---@field near string the same, from the caller's folder
---@field roots? string[] as in a kiln.Asked; the first release recorded none
---@field needs kiln.Needs
---@field amendments table<string, any> what planning changed in the request
---@field handed { backend: string, request: table }[] whom it was handed over to, in turn
---@field links table<string, string> where the artifacts in it were, by their digests
---@field sources string a member: see kiln.bundle.sources
---@field entries kiln.SealedEntry[] its result, and then what its plan built first
---@field refusal? string the compiler's words, in place of a result

---@class kiln.SealedMemo: kiln.BundleRecord
---@field key string
---@field log string its guard, encoded
---@field seconds number
---@field text string

---@class kiln.SealedWinner: kiln.BundleRecord
---@field winner kiln.Winner

--- The name of a type, with "?" if it may be absent; a table of fields; or a test.
---@alias kiln.RecordShape string|table|fun(value: any): any

---@param value any
---@param shape kiln.RecordShape
---@return boolean
local function fits(value, shape)
  if type(shape) == "function" then return shape(value) and true or false end
  if type(shape) == "string" then
    return value == nil and shape:sub(-1) == "?"
      or type(value) == shape:match "%a+" and value == value
  end
  for field, inner in pairs(shape) do
    if type(value) ~= "table" or not fits(value[field], inner) then return false end
  end
  return true
end

---@param key_type type
---@param shape kiln.RecordShape
---@return kiln.RecordShape
local function each(key_type, shape)
  return function(value)
    for key, item in pairs(type(value) == "table" and value or {}) do
      if type(key) ~= key_type or not fits(item, shape) then return false end
    end
    return type(value) == "table"
  end
end

---@param shape kiln.RecordShape
---@return kiln.RecordShape
local function list(shape)
  return function(value)
    if not fits(value, each("number", shape)) then return false end
    for place, key in ipairs(plain.sorted_keys(value)) do
      if place ~= key then return false end
    end
    return true
  end
end

---@param shape kiln.RecordShape
---@return kiln.RecordShape
local function optional(shape)
  return function(value)
    return value == nil or fits(value, shape)
  end
end

---@param value any
---@return boolean
local function is_digest(value)
  return type(value) == "string" and #value == 16
end

--- Relative, and never up.
---@param path any
---@return boolean
local function is_inner(path)
  return type(path) == "string" and not path:find "%z" and not ("/" .. path .. "/"):find "/%.?%.?/"
end

---@param log any
---@return boolean
local function is_guard(log)
  return fits(
    plain.restore(core.decode(log)[1]),
    each("string", function(conditions)
      return type(conditions) == "number" or guards.are_tests(conditions)
    end)
  )
end

local ENTRY = {
  key = is_digest,
  digest = is_digest,
  log = "string",
  seconds = "number",
  outputs = list(function(output)
    return fits(output, { is_inner, is_digest }) and #output == 2
  end),
  tree = list { path = is_inner, member = "string?", is_program = "boolean?" },
  record = "string",
  facts = list "string",
}

local WINNER = {
  key = function(key)
    return type(key) == "string" and #key == 32 and not key:find "%X"
  end,
  name = "string",
  problem = "string",
  device = "string",
  winner = "string",
  parameters = "table?",
  seconds = "number?",
  pinned = "boolean?",
  portable_uses = "table?",
  code = "string?",
  check = "string?",
  search = "string?",
  tried_on = "table?",
}

local COMMON = { slot = "string", recorded = "number", members = list "string" }

local SHAPES = {
  requests = {
    backend = "string",
    name = "string?",
    parts = each("string", { digest = "string", shown = "string?", lines = "string?" }),
    place = "string",
    near = "string",
    roots = optional(list "string"),
    needs = { arch = "string?", features = list "string", targets = each("string", "string") },
    amendments = "table",
    handed = list { backend = "string", request = "table" },
    links = each("string", "string"),
    sources = "string",
    entries = list(ENTRY),
    refusal = "string?",
  },
  memos = { key = is_digest, log = is_guard, seconds = "number", text = "string" },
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

M.KINDS = { "requests", "memos", "winners", "misses" }
M.WINNER_FIELDS = plain.sorted_keys(WINNER)

---@param value table
---@return string
function M.encode(value)
  return core.encode { plain.canonical(value) }
end

--- A record of a kind, or a list of "sources"; or nil if it is malformed.
---@param kind string
---@param bytes string
---@return any
function M.decode(kind, bytes)
  local ok, value = pcall(function()
    local found = plain.restore(core.decode(bytes)[1])
    return fits(found, SHAPES[kind]) and (kind == "sources" or fits(found, COMMON)) and found
  end)
  if not (ok and value) then return nil end
  return (kind ~= "requests" or value.entries[1] or value.refusal) and value or nil
end

return M
