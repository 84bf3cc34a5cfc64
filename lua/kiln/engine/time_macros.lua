-- Tells the tracer how to notice that a C preprocessor's macros for the date and time were used.
-- core/deps/time_macros.h has the method.
local M = {}

--- Files with these suffixes go through a C preprocessor.
---@type string[]
M.SOURCE_SUFFIXES = {}
for suffix in ("c h cc cp cpp cxx c++ C hh hpp hxx cu cuh hip cl m mm S F F90"):gmatch "%S+" do
  table.insert(M.SOURCE_SUFFIXES, "." .. suffix)
end

--- Returns the paths where the C library looks for a program's time zone, according to tzset(3).
---@param variables string[] the program's, as NAME=value
---@return string[]
function M.zone_paths(variables)
  local paths = { "/etc/localtime", "/usr/share/zoneinfo" }
  for _, variable in ipairs(variables) do
    local path = variable:match "^TZ=:?(/.+)" or variable:match "^TZDIR=(/.-)/*$"
    if path then table.insert(paths, path) end
  end
  return paths
end

return M
