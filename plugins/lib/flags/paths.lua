-- Knows how a compiler's flags put a checkout's path into a result, or keep it out.
local set_of = require("kiln.plugins.lib.flags.syntax").set_of

local M = {}

--- These flags change the paths that __FILE__ gives.
M.MAPS_MACROS = set_of "-ffile-prefix-map= -fmacro-prefix-map="

--- Gives flags that make each of some names a call of a macro with too few arguments. That is an
--- error wherever it is expanded, even in an argument that is then turned into a string.
---@param names string with spaces between them
---@param ... string further flags
---@return string[]
local function forbidding(names, ...)
  local flags = { "-E", "-w", "-Dkiln_path(a,b)=", ... }
  for name in names:gmatch "%S+" do
    table.insert(flags, "-U" .. name)
    table.insert(flags, ("-D%s=kiln_path()"):format(name))
  end
  return flags
end

-- In a function's signature, clang calls a lambda or an unnamed type by its file's unmapped path.
local SIGNATURES = "__PRETTY_FUNCTION__ __builtin_source_location"

--- With these flags, the preprocessor fails on every macro or builtin that gives a file's path.
M.FORBIDS_PATHS = forbidding("__FILE__ __BASE_FILE__ __builtin_FILE " .. SIGNATURES)

--- With these flags, it fails only on those that a prefix map does not change. `assert` may pass,
--- since it hands the whole text to the C library, and so a path in that shows in the object.
M.FORBIDS_SIGNATURES = forbidding(SIGNATURES, "-D__assert_fail(...)=")

---@param path string
---@param folder string
---@return boolean
function M.is_within(path, folder)
  return (path .. "/"):sub(1, #folder + 1) == folder .. "/"
end

--- Gives the folder that some flags take out of __FILE__, if that folder contains `inner`.
---@param flags kiln.Flag[]
---@param inner string
---@return string?
function M.mapped_folder(flags, inner)
  for _, flag in ipairs(flags) do
    local old = M.MAPS_MACROS[flag.name] and flag.operand:match "^(/[^=]-)/*=[^=]*$"
    if old and M.is_within(inner, old) then return old end
  end
  return nil
end

--- Says whether some flags make a folder's path data for the program: in a macro, or as what a
--- prefix map puts into __FILE__.
---@param folder string
---@param flags kiln.Flag[]
---@return boolean
function M.is_data(folder, flags)
  local data = {}
  for _, flag in ipairs(flags) do
    if flag.name:find "%-prefix%-map=$" then
      table.insert(data, flag.operand:match "=.*" or "")
    elseif flag.name == "-D" or not flag.kind then
      table.insert(data, table.concat(flag.words, " "))
    end
  end
  return table.concat(data, " "):find(folder, 1, true) ~= nil
end

return M
