-- Seeds the property tests. Each has a fixed seed, which a number in KILN_TEST_SEED changes.
local M = {}

local OFFSET = 1000 * tonumber(os.getenv "KILN_TEST_SEED" or 0)

--- Returns the seed to use in place of a test's own, which must be below 1000.
function M.of(own)
  return own + OFFSET
end

function M.start(own)
  math.randomseed(M.of(own))
end

return M
