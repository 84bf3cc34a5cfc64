-- Turns a request into a job for kiln_triton.py.
local kiln = require "kiln"
local python = require "kiln.plugins.lib.python"
local types = require "kiln.plugins.lib.triton.types"

local M = {}

local OWN_OPTIONS = { "num_warps", "num_stages", "num_ctas", "debug" }

-- These say where Triton's own cache is, or what the request says. They reach neither job nor key.
local WITHHELD = {
  "TRITON_HOME",
  "TRITON_CACHE_DIR",
  "TRITON_CACHE_MANAGER",
  "TRITON_REMOTE_CACHE_BACKEND",
  "TRITON_STORE_BINARY_ONLY",
  "TRITON_OVERRIDE_ARCH",
}

--- For the backend's `env`: what Triton and its LLVM honour.
M.env = {
  "TRITON_*",
  "MLIR_*",
  "LLVM_*",
  "NVPTX_*",
  "AMDGCN_*",
  "PTXAS_OPTIONS",
  "DISABLE_PTXAS_OPT",
  "DISABLE_LLVM_OPT",
  "DISABLE_MMA_*",
  "ALLOW_LHS_TMEM_LAYOUT_CONVERSION",
  unpack(python.env),
}

---@param map table
---@return string[]
local function sorted_names(map)
  local names = {}
  for name in pairs(map) do
    names[#names + 1] = type(name) == "string" and name:match "^[%a_\128-\255][%w_\128-\255]*$"
      or kiln.fail("usage", "triton: expected a table of names, and found the key '%s'", name)
  end
  table.sort(names)
  return names
end

---@param value number|ffi.cdata*
---@return string?
local function encode_number(value)
  return python.json_number(value) or tonumber(value) and python.json_number(tonumber(value))
end

--- JSON that is the same for equal values, and exact.
---@param value any
---@return string
local function encode(value)
  local kind, items = type(value), {}
  if kind == "boolean" then return tostring(value) end
  if kind == "string" then
    return '"'
      .. value:gsub('[%c"\\]', function(byte)
        return ("\\u%04x"):format(byte:byte())
      end)
      .. '"'
  elseif kind ~= "table" then
    return (kind == "number" or kind == "cdata") and encode_number(value)
      or kiln.fail("usage", "triton: a constant or an option cannot be %s", tostring(value))
  end
  local is_list = python.is_list(value)
  for i, item in ipairs(is_list and value or sorted_names(value)) do
    items[i] = is_list and encode(item) or encode(item) .. ":" .. encode(value[item])
  end
  return (is_list and "[%s]" or "{%s}"):format(table.concat(items, ","))
end

---@param field string
---@param value any
---@return string
function M.word(field, value)
  return field .. "=" .. encode(value)
end

---@param request kiln.Request
---@return table<string, string>
local function signature_of(request)
  local signature = {}
  for name, text in pairs(request.signature or {}) do
    signature[name] = text ~= "constexpr" and types.parse(tostring(text)).text or nil
  end
  return signature
end

---@param request kiln.Request
---@return table
local function options_of(request)
  local options = {}
  for name, value in pairs(request.options or {}) do
    options[name] = value
  end
  for _, name in ipairs(OWN_OPTIONS) do
    local value = request[name]
    if
      type(value) == "number" and (value % 1 ~= 0 or value < (name == "num_stages" and 0 or 1))
    then
      kiln.fail("usage", "triton: '%s' cannot be %s", name, value)
    end
    options[name] = value or options[name]
  end
  return options
end

--- The job's arguments, after the action.
---@param request kiln.Request
---@return string[]
function M.words(request)
  local words, labels =
    { M.word("kernel", request.kernel), M.word("origin", request.file or "") }, {}
  for i, helper in ipairs(request.helpers or {}) do
    labels[i] = helper.label
  end
  words[#words + 1] = labels[1] and M.word("helpers", labels)
  words[#words + 1] = request.parameters and M.word("parameters", request.parameters)
  local function add(field, map)
    for _, name in ipairs(sorted_names(map or {})) do
      words[#words + 1] = M.word(field .. "." .. name, map[name])
    end
  end
  add("signature", signature_of(request))
  add("constants", request.constants)
  add("globals", request.globals)
  add("options", options_of(request))
  return words
end

---@param arch string or "interpreter"
---@return table
function M.worker(arch)
  return python.worker(python.folder .. "kiln_triton.py", arch)
end

---@param request kiln.Request
---@return table
function M.variables(request)
  local variables = python.variables() --[[@as table]]
  for _, name in ipairs(WITHHELD) do
    variables[name] = false
  end
  variables.TRITON_INTERPRET = request.interpret and "1" or false
  variables.TRITON_DISABLE_LINE_INFO = os.getenv "TRITON_DISABLE_LINE_INFO"
    or request.debug and "0"
    or "1"
  return variables
end

return M
