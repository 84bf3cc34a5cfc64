-- Turns a Triton request into a job for kiln_triton.py: the worker's command, the job's words and
-- its environment. After the action, each word is FIELD=JSON or TABLE.NAME=JSON. The words are part
-- of the cache key, so equal requests must give equal words.
local ffi = require "ffi"
local kiln = require "kiln"
local python = require "kiln.plugins.lib.python"
local types = require "kiln.plugins.lib.triton.types"

local M = {}

local SCRIPT = kiln.plugin_file "triton/kiln_triton.py"

-- A request has these among its own fields, and the rest of Triton's options in `options`.
local OWN_OPTIONS = { "num_warps", "num_stages", "num_ctas", "debug" }

-- These are for Triton's own cache and autotuner, or would override the request. They are kept out
-- of both the job and the key.
local WITHHELD = {
  "TRITON_HOME",
  "TRITON_CACHE_DIR",
  "TRITON_CACHE_MANAGER",
  "TRITON_REMOTE_CACHE_BACKEND",
  "TRITON_STORE_BINARY_ONLY",
  "TRITON_OVERRIDE_ARCH",
  "TRITON_CACHE_AUTOTUNING",
  "TRITON_PRINT_AUTOTUNING",
}

-- A job and its ptxas are short-lived, so page faults take a sixth of their time. They have a third
-- fewer if malloc takes its memory in huge pages and keeps it.
local MALLOC_TUNABLES = table.concat({
  "glibc.malloc.hugetlb=1",
  "glibc.malloc.top_pad=0x400000",
  "glibc.malloc.mmap_threshold=0x2000000",
  "glibc.malloc.trim_threshold=0x10000000",
}, ":")

--- For the backend's `env`: the variables that Triton and its LLVM honour.
M.env = {
  "TRITON_*",
  "MLIR_*",
  "LLVM_*",
  "NVPTX_*",
  "AMDGCN_*",
  "PTXAS_OPTIONS",
  "DISABLE_PTXAS_OPT",
  "DISABLE_LLVM_OPT",
  "USE_IR_LOC",
  "DISABLE_MMA_*",
  "ALLOW_LHS_TMEM_LAYOUT_CONVERSION",
  unpack(python.env),
}

--- Raises an error unless each of a table's keys is a name in Python.
---@param map table
local function check_names(map)
  for name in pairs(map) do
    if type(name) ~= "string" or not name:find "^[%a_\128-\255][%w_\128-\255]*$" then
      kiln.fail("usage", "triton: expected a table of names, and found the key '%s'", name)
    end
  end
end

--- Is asked about each value that goes into JSON. It spells numbers, and rejects what Triton cannot
--- take.
---@param value any
---@return string? text nil for the usual text
local function format_value(value)
  local kind = type(value)
  if kind == "boolean" or kind == "string" then return nil end
  if rawequal(value, kiln.util.json.null) then return "null" end
  if ffi.istype("void *", value) and value == nil then return "null" end -- This is Python's None.
  if kind == "table" then
    if not python.is_list(value) then check_names(value) end
    return nil
  end
  return python.json_number(value)
    or python.json_number(tonumber(value)) -- This is for the FFI's narrow integers.
    or kiln.fail("usage", "triton: a constant or an option cannot be %s", tostring(value))
end

--- Returns a value as JSON for the worker.
---@param value any
---@return string
function M.json(value)
  return python.json(value, format_value)
end

--- Returns one word of a job.
---@param field string
---@param value any
---@return string
function M.word(field, value)
  return field .. "=" .. M.json(value)
end

--- Returns the request's types as Triton spells them. A "constexpr" has only a value.
---@param request kiln.Request
---@return table<string, string>
local function signature_of(request)
  local signature = {}
  for name, text in pairs(request.signature or {}) do
    if text ~= "constexpr" then signature[name] = types.parse(tostring(text)).text end
  end
  return signature
end

--- Returns all of the request's options for Triton's compiler, in one table.
---@param request kiln.Request
---@return table
local function options_of(request)
  local options = {}
  for name, value in pairs(request.options or {}) do
    options[name] = value
  end
  for _, name in ipairs(OWN_OPTIONS) do
    local value = request[name]
    local least = name == "num_stages" and 0 or 1
    if type(value) == "number" and not kiln.util.ranges.is_integer(value, least) then
      kiln.fail("usage", "triton: '%s' cannot be %s", name, value)
    end
    options[name] = value or options[name]
  end
  return options
end

--- Adds a word for each field of a table, in order of name.
---@param words string[]
---@param name string what the job calls the table
---@param map table
local function add_fields(words, name, map)
  check_names(map)
  for _, key in ipairs(kiln.util.sorted_keys(map)) do
    table.insert(words, M.word(name .. "." .. key, map[key]))
  end
end

--- Returns the job's words, without the action that comes first.
---@param request kiln.Request
---@return string[]
function M.words(request)
  local words = { M.word("kernel", request.kernel), M.word("origin", request.file or "") }
  local labels = {}
  for i, helper in ipairs(request.helpers or {}) do
    labels[i] = helper.label
  end
  if labels[1] then table.insert(words, M.word("helpers", labels)) end
  if request.parameters then table.insert(words, M.word("parameters", request.parameters)) end
  add_fields(words, "signature", signature_of(request))
  add_fields(words, "constants", request.constants or {})
  add_fields(words, "globals", request.globals or {})
  add_fields(words, "options", options_of(request))
  return words
end

--- Returns the command of the worker for an architecture.
---@param arch string an architecture, or "interpreter"
---@return table
function M.worker(arch)
  local command = python.worker(SCRIPT, arch)
  table.insert(command, 2, "-S") -- kiln_imports.search does what this flag skips.
  return command
end

--- Returns the names of the packages' metadata in a folder. Python's own folders need none.
---@param folder string
---@return string[]
local function metadata_in(folder)
  local names = {}
  if folder:find "%-packages$" or folder:find "/lib/python%d" then return names end
  for _, name in ipairs(kiln.files.list(folder)) do
    if name:find "%.dist%-info$" or name:find "%.egg%-info$" then table.insert(names, name) end
  end
  table.sort(names)
  return names
end

--- Returns the folders to import from, as kiln_imports.search takes them. They are not left in
--- PYTHONPATH, because Python lists those as it starts, and any new file there would be a miss.
---@param request kiln.Request
---@param has_imports boolean
---@return string|false json
local function search_path(request, has_imports)
  local folders = { unpack(has_imports and kiln.config.triton.path or {}) }
  local inherited = (request.env or {}).PYTHONPATH == nil and os.getenv "PYTHONPATH" or ""
  for folder in (inherited == "" and "" or inherited .. ":"):gmatch "([^:]*):" do
    table.insert(folders, kiln.files.absolute(folder, request.cwd))
  end
  local entries = {}
  local is_listed = {}
  for _, folder in ipairs(folders) do
    if not is_listed[folder] then table.insert(entries, { folder, metadata_in(folder) }) end
    is_listed[folder] = true
  end
  return entries[1] ~= nil and python.json(entries)
end

--- Gives a job the folders for Triton's dumps and overrides. The defaults are in the user's home.
---@param variables table
---@param cwd string?
local function add_debugging_folders(variables, cwd)
  local home = os.getenv "TRITON_HOME" or os.getenv "HOME" or "/"
  for _, use in ipairs { "DUMP", "OVERRIDE" } do
    local name = ("TRITON_%s_DIR"):format(use)
    local folder = os.getenv(name) or home .. "/.triton/" .. use:lower()
    local is_used = os.getenv("TRITON_KERNEL_" .. use) ~= nil
    variables[name] = is_used and kiln.files.absolute(folder, cwd) or nil
  end
end

--- Returns the variables for a plan's `env`, in which false unsets a variable.
---@param request kiln.Request
---@param has_imports boolean whether the job may import anything but Triton
---@return table
function M.variables(request, has_imports)
  local variables = python.variables() --[[@as table]]
  for _, name in ipairs(WITHHELD) do
    variables[name] = false
  end
  variables.TRITON_INTERPRET = request.interpret and "1" or false
  variables.GLIBC_TUNABLES = MALLOC_TUNABLES
  variables.PYTHONPATH = false
  variables.KILN_WORKER_FOLDERS = search_path(request, has_imports)
  if request.lowered then
    variables.TRITON_OVERRIDE_ARCH = nil -- The front end has heeded this, so the stages must too.
    return variables
  end
  add_debugging_folders(variables, request.cwd)
  local default = request.debug and "0" or "1"
  variables.TRITON_DISABLE_LINE_INFO = os.getenv "TRITON_DISABLE_LINE_INFO" or default
  return variables
end

return M
