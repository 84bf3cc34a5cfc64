-- Tells kiln-cc which variables the usual compilers read.
local M = {}

function M.variable()
  return nil
end

function M.depends_on_cpu()
  return false
end

return M
