-- What the C-like backends share in order to name a plan's `checkout`: the folder that __FILE__ is
-- made relative to, and the test of whether a program has that folder's path as data.
local flag_reader = require "kiln.plugins.lib.flags"
local kiln = require "kiln"
local paths = require "kiln.plugins.lib.flags.paths"
local sources = require "kiln.plugins.lib.source"

local M = {}

--- If a request's `file` is a relative path, makes __FILE__ relative too, as the bare compiler's
--- is. The result then has nothing of the caller's folder. The caller's own map takes precedence.
---@param request kiln.Request
---@param ... kiln.Flags the caller's
---@return string? folder what __FILE__ is relative to
---@return string? flag the flag of gcc and clang that makes it so
function M.relative_paths(request, ...)
  local cwd = request.cwd
  if not (cwd and kiln.has_relative_file(request)) then return nil end
  if cwd == "/" or cwd:find "[=%c]" then return nil end
  for _, flags in ipairs { ... } do
    if flag_reader.find(flags.driver, paths.MAPS_MACROS) then return nil end
  end
  return cwd, "-fmacro-prefix-map=" .. cwd .. "/="
end

--- Says whether a folder's path is data for the program: in its texts, in a macro, or as what a
--- prefix map puts into __FILE__.
---@param folder string
---@param request kiln.Request
---@param text? string the source as the caller wrote it
---@param flags kiln.Flag[]
---@return boolean
function M.is_data(folder, request, text, flags)
  if text and text:find(folder, 1, true) then return true end
  local data = sources.defines(request.defines)
  for _, header in pairs(request.headers or {}) do
    if type(header) == "string" then table.insert(data, header) end
  end
  return table.concat(data, " "):find(folder, 1, true) ~= nil or paths.is_data(folder, flags)
end

return M
