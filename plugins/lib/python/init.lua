-- Helps a backend whose compiler is a Python library. It names the warm worker that runs the
-- backend's script (kiln_serve.py), and calls into that worker with copies of host memory
-- (kiln_arrays.py). This module is public: docs/guides/workers.md describes it.
--
-- A call reaches the job on its standard input, and the job's standard output is the reply:
--
--   request  = JSON newline segment...
--   JSON     = { "arguments": [ argument, ... ], "segments": [ SIZE, ... ] }
--   argument = [ "plain", VALUE ]
--            | [ "tensor", { "type", "size", "shape", "strides", "segment", "offset" } ]
--   reply    = segment...
--
-- A segment is a range of the caller's memory. Tensors that overlap share a segment, so that they
-- alias in Python as they do here. `segment` counts from 0, and `offset` is in bytes within it.
local ffi = require "ffi"
local kiln = require "kiln"

local M = {}

--- For a backend's `env`: the variables that Python honours, and the tools that choose a Python.
M.env = {
  "PYTHONPATH",
  "PYTHONHOME",
  "PYTHONNOUSERSITE",
  "PYTHONOPTIMIZE",
  "PYENV_*",
  "LD_LIBRARY_PATH",
}

--- Returns the variables for a plan's `env`. A step's HOME is private, so the folder of the user's
--- own packages has to be named. The threads that NumPy would start do not survive a fork.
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

local SERVER = kiln.plugin_file "lib/python/kiln_serve.py"

--- Returns the command for a plan's `worker`.
---@param script string the absolute path of a Python file that defines `job`, and perhaps `warm`
---@param ... string the arguments for `warm`
---@return table
function M.worker(script, ...)
  return { kiln.config.python, "-B", SERVER, script, ... }
end

--- Reads a request's Python module.
---@param request kiln.Request has one of `source` and `file`
---@param backend string the backend's name, for a message
---@return string text
---@return string origin the file's path, or "" for a `source`, as kiln_modules.load takes it
function M.source(request, backend)
  if (request.source == nil) == (request.file == nil) then
    kiln.fail("usage", "%s needs one of 'source' and 'file'", backend)
  end
  return request.source or kiln.files.read(request.file), request.file or ""
end

local NOT_FINITE = { inf = "Infinity", ["-inf"] = "-Infinity", nan = "NaN" }

--- Returns a number as Python's JSON spells it, with every digit. A whole number is an integer,
--- unless it is -0 or an FFI float or double.
---@param value any
---@return string? text nil unless the value is a Lua number, a 64-bit integer, a float or a double
function M.json_number(value)
  if kiln.util.ranges.is_int64(value) then return (tostring(value):match "^%-?%d+") end
  if type(value) == "number" and value % 1 == 0 and 1 / value ~= -math.huge then
    return ("%.0f"):format(value)
  end
  if type(value) == "number" or ffi.istype("float", value) or ffi.istype("double", value) then
    local text = ("%.17g"):format(tonumber(value)):gsub("^%-?%d+$", "%0.0")
    return NOT_FINITE[text] or text
  end
  return nil
end

--- Returns plain data as JSON from which Python reads the very same numbers.
---@param value any
---@param format? fun(value: any): string? is used in place of `json_number`
---@return string
function M.json(value, format)
  return kiln.util.json.encode(value, { format = format or M.json_number, keep_bytes = true })
end

--- Says whether a value is a table with no keys but 1, 2 and so on.
---@param value any
---@return boolean
function M.is_list(value)
  if type(value) ~= "table" then return false end
  local count = 0
  for _ in pairs(value) do
    count = count + 1
    if type(value[count]) == "nil" then return false end -- A null pointer is equal to nil.
  end
  return true
end

--- A range of host memory that a call copies.
---@class kiln.Segment
---@field first number the address of its first byte
---@field limit number the address after its last byte
---@field is_writable? boolean

--- The memory of one of a call's tensors.
---@class kiln.ArgumentSpan: kiln.Segment
---@field tensor kiln.Tensor keeps the memory alive
---@field fields table what Python is told about the tensor

--- Copies a list of integers without any -0, which Python would read as a float.
---@param list integer[]
---@return integer[]
local function integers(list)
  local copy = {}
  for i, number in ipairs(list) do
    copy[i] = number == 0 and 0 or number
  end
  return copy
end

--- Returns one argument of a call, as the request's JSON has it.
---@param value any
---@param position integer for a message
---@return table argument
---@return kiln.ArgumentSpan? span the argument's memory, if it is a tensor
local function encode_argument(value, position)
  local is_memory = type(value) == "cdata" and not M.json_number(value)
    or type(value) == "table" and value.what
  if not is_memory then return { "plain", value == nil and kiln.util.json.null or value } end
  local tensor = kiln.tensor(value)
  if not (tensor.shape and tensor.type and tensor:is_on "host") then
    local remedy = "give an FFI array, or kiln.tensor(pointer, { shape = ... })"
    kiln.fail("usage", "argument %d must be host memory of a known size: %s", position, remedy)
  end
  local address = tonumber(ffi.cast("uintptr_t", tensor.data))
  local first, limit = tensor:extent()
  local fields = {
    type = tensor.type,
    size = kiln.dtype(tensor.type).size,
    shape = integers(tensor.shape),
    strides = integers(tensor.strides),
    offset = -first,
  }
  local span = {
    first = address + first,
    limit = address + limit,
    is_writable = not tensor.read_only,
    tensor = tensor,
    fields = fields,
  }
  return { "tensor", fields }, span
end

--- Joins the spans that overlap into segments, and tells each tensor where it is in its segment.
---@param spans kiln.ArgumentSpan[]
---@return kiln.Segment[]
local function join_spans(spans)
  table.sort(spans, function(a, b)
    return a.first < b.first
  end)
  local segments = {}
  for _, span in ipairs(spans) do
    local segment = segments[#segments]
    if not segment or span.first >= segment.limit then
      segment = { first = span.first, limit = span.limit }
      table.insert(segments, segment)
    end
    segment.limit = math.max(segment.limit, span.limit)
    segment.is_writable = segment.is_writable or span.is_writable
    span.fields.segment = #segments - 1
    span.fields.offset = span.fields.offset + span.first - segment.first
  end
  return segments
end

--- Writes only the bytes that the job changed, since other tasks may have written the rest
--- meanwhile.
---@param address number
---@param before string what the job was given
---@param after string what it gave back
local function write_changes(address, before, after)
  local memory = ffi.cast("uint8_t *", address) ---@type any
  for i = 1, #after do
    if after:byte(i) ~= before:byte(i) then memory[i - 1] = after:byte(i) end
  end
end
jit.on(write_changes)

--- Runs a job in a worker, uncached, on a copy of some arguments. The job gets them from
--- `kiln_arrays.arguments`, and what it writes to their memory is copied back.
---@param command table as for kiln.run, with a `worker`
---@param ... any the arguments: numbers, plain data, and host memory of a known size
function M.call(command, ...)
  local arguments = {}
  local spans = {}
  for i = 1, select("#", ...) do
    local argument, span = encode_argument(select(i, ...), i)
    arguments[i] = argument
    if span then table.insert(spans, span) end
  end
  local segments = join_spans(spans)
  local sizes = {}
  local contents = {}
  for i, segment in ipairs(segments) do
    sizes[i] = segment.limit - segment.first
    contents[i] = ffi.string(ffi.cast("char *", segment.first), sizes[i])
  end
  local header = M.json { arguments = arguments, segments = sizes } .. "\n"
  command.stdin = table.concat { header, unpack(contents) }

  local ran = kiln.run(command)
  if ran.status ~= 0 or #ran.stdout ~= #command.stdin - #header then
    kiln.fail("exception", "%sthe call in Python ended with status %d", ran.stderr, ran.status)
  end
  io.stderr:write(ran.stderr)
  local position = 0
  for i, segment in ipairs(segments) do
    local bytes = ran.stdout:sub(position + 1, position + sizes[i])
    if segment.is_writable and bytes ~= contents[i] then
      write_changes(segment.first, contents[i], bytes)
    end
    position = position + sizes[i]
  end
end

return M
