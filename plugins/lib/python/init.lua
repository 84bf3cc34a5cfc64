-- For backends whose compiler is a Python library. docs/guides/workers.md describes it.
local ffi = require "ffi"
local json = require "dkjson"
local kiln = require "kiln"

local M = {}

M.folder = kiln.plugin_file "lib/python/"

--- For a backend's `env`: what Python, and the tools that choose one, honour.
M.env = {
  "PYTHONPATH",
  "PYTHONHOME",
  "PYTHONNOUSERSITE",
  "PYTHONOPTIMIZE",
  "PYENV_*",
  "LD_LIBRARY_PATH",
}

--- For a plan's `env`. A step's HOME is private, so the user's own packages have to be named; and
--- the threads that NumPy would start do not survive a fork.
---@return table<string, string?>
function M.variables()
  local home = os.getenv "HOME"
  return {
    PYTHONUSERBASE = os.getenv "PYTHONUSERBASE" or home and home .. "/.local",
    PYTHONHASHSEED = "0",
    PYTHONUTF8 = "1",
    OPENBLAS_NUM_THREADS = "1",
  }
end

--- For a plan's `worker`. The script defines `job`, and perhaps `warm`, which gets the rest.
---@param script string an absolute path
---@return table
function M.worker(script, ...)
  return { kiln.config.python, "-B", M.folder .. "kiln_serve.py", script, ... }
end

--- The text of a request's `source` or `file`, and the `origin` for kiln_modules.load.
---@param request kiln.Request
---@param backend string
---@return string text
---@return string origin
function M.source(request, backend)
  if (request.source == nil) == (request.file == nil) then
    kiln.fail("usage", "%s needs one of 'source' and 'file'", backend)
  end
  return request.source or kiln.files.read(request.file), request.file or ""
end

---@class kiln.Segment
---@field from number an address
---@field before number
---@field is_writable? boolean

--- A number with every digit, as Python would write it. A whole one is an integer, unless it is an
--- FFI float or double, or -0.
---@param value any
---@return string? text nil if it is no number, or another of the FFI's
---@return boolean? is_integer
function M.number(value)
  if ffi.istype("int64_t", value) or ffi.istype("uint64_t", value) then
    return tostring(value):match "^%-?%d+", true
  elseif type(value) == "number" and value % 1 == 0 and 1 / value ~= -math.huge then
    return ("%.0f"):format(value), true
  elseif type(value) == "number" or ffi.istype("float", value) or ffi.istype("double", value) then
    return (("%.17g"):format(tonumber(value)):gsub("^%-?%d+$", "%0.0")), false
  end
  return nil
end

--- Whether it is a table with no keys but 1, 2 and so on.
---@param list any
---@return boolean
function M.is_list(list)
  if type(list) ~= "table" then return false end
  local count = 0
  for _ in pairs(list) do
    count = count + 1
    if list[count] == nil then return false end
  end
  return true
end

---@param tensor kiln.Tensor
---@return number
local function address_of(tensor)
  return tonumber(ffi.cast("uintptr_t", tensor.data)) --[[@as number]]
end

local NOT_FINITE = { inf = "Infinity", ["-inf"] = "-Infinity", nan = "NaN" }

--- The same, as Python's JSON spells it.
---@param value any
---@return string?
function M.json_number(value)
  local text = M.number(value)
  return NOT_FINITE[text] or text
end

local Exact = {}

function Exact.__tojson(number)
  return number[1]
end

--- A copy whose numbers reach Python as they are. dkjson would round them, or write null.
---@param value any
---@param copies table<table, table> those made so far, so that dkjson can report a cycle
---@return any
local function exact(value, copies)
  local digits = M.json_number(value)
  if digits then return setmetatable({ digits }, Exact) end
  if type(value) ~= "table" then return value end
  if copies[value] then return copies[value] end
  local copy = {}
  copies[value] = copy
  for key, item in pairs(value) do
    copy[key] = exact(item, copies)
  end
  return setmetatable(copy, getmetatable(value))
end

---@param value any
---@param position integer
---@return table # its kind, and what Python gets
---@return kiln.Segment? memory that it takes
local function encode(value, position)
  local digits, is_integer = M.number(value)
  if digits then
    return { is_integer and "integer" or "float", digits }
  elseif type(value) ~= "cdata" and not (type(value) == "table" and value.what) then
    return { "plain", value == nil and json.null or exact(value, {}) }
  end
  local tensor = kiln.tensor(value)
  if not (tensor.shape and tensor.type and tensor:is_on "host") then
    local remedy = "give an FFI array, or kiln.tensor(pointer, { shape = ... })"
    kiln.fail("usage", "argument %d must be host memory of a known size: %s", position, remedy)
  end
  local from, before = tensor:extent()
  local given = { type = tensor.type, size = kiln.dtype(tensor.type).size, offset = -from }
  given.shape, given.strides = tensor.shape, tensor.strides
  from, before = address_of(tensor) + from, address_of(tensor) + before
  return { "tensor", given }, { from = from, before = before, given = given, tensor = tensor }
end

--- Joins those that overlap, so that arguments alias in Python as they do here.
---@param spans table[]
---@return kiln.Segment[]
local function join(spans)
  local segments = {}
  table.sort(spans, function(a, b)
    return a.from < b.from
  end)
  for _, span in ipairs(spans) do
    local last = segments[#segments]
    if not last or span.from >= last.before then
      last = { from = span.from, before = span.before }
      segments[#segments + 1] = last
    end
    last.before = math.max(last.before, span.before)
    last.is_writable = last.is_writable or not span.tensor.read_only
    span.given.segment, span.given.offset = #segments - 1, span.given.offset + span.from - last.from
  end
  return segments
end

--- Writes only the bytes that have changed, since other tasks may have written the rest meanwhile.
---@param address number
---@param before string
---@param after string
local function apply(address, before, after)
  local memory = ffi.cast("uint8_t *", address) ---@type any
  for i = 1, #after do
    if after:byte(i) ~= before:byte(i) then memory[i - 1] = after:byte(i) end
  end
end
jit.on(apply)

--- Runs a job in a worker, uncached, on a copy of some arguments, which kiln_arrays.arguments gives
--- it. What it writes to their memory is copied back.
---@param command table as for kiln.run, with a `worker`
---@param ... any numbers, plain data, and host memory of a known size
function M.call(command, ...)
  local arguments, spans, sizes, parts = {}, {}, {}, { "" }
  for i = 1, select("#", ...) do
    arguments[i], spans[#spans + 1] = encode(select(i, ...), i)
  end
  local segments = join(spans)
  for i, segment in ipairs(segments) do
    sizes[i] = segment.before - segment.from
    parts[i + 1] = ffi.string(ffi.cast("char *", segment.from), sizes[i])
  end
  parts[1] = json.encode { arguments = arguments, segments = sizes } .. "\n"
  command.stdin = table.concat(parts)
  local ran, at = kiln.run(command), 0
  if ran.status ~= 0 or #ran.stdout ~= #command.stdin - #parts[1] then
    kiln.fail("exception", "%sthe call in Python ended with status %d", ran.stderr, ran.status)
  end
  io.stderr:write(ran.stderr)
  for i, segment in ipairs(segments) do
    local bytes = ran.stdout:sub(at + 1, at + sizes[i])
    if segment.is_writable and bytes ~= parts[i + 1] then
      apply(segment.from, parts[i + 1], bytes)
    end
    at = at + sizes[i]
  end
end

return M
