-- Tells kiln-cc whether a run was of the usual compilers.
local M = {}

function M.review()
  return { is_known = false }
end

return M
