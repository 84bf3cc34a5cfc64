-- Implements `kiln-cc --explain`, which says what a command would find in the local cache. It runs,
-- restores and counts nothing. It is not part of `kiln explain`, because a command's keys depend on
-- the process that is asked: on its variables, its streams and its umask.
local caches = require "kiln.store"
local checkouts = require "kiln.front.cc.checkouts"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local explain = require "kiln.front.cc.explain"
local hits = require "kiln.front.cc.hits"
local invocations = require "kiln.front.cc.invocations"

local M = {}

---@param invocation kiln.Invocation
---@return kiln.Entry?
local function find(invocation)
  for _, cache in ipairs(caches.readable()) do
    local record = hits.find(invocation, cache)
    if record then return cache.store:describe(record) end
  end
  return nil
end

---@param argv string[] the command
---@return string title
---@return string[] reasons
local function describe(argv)
  local title = "the command would miss, because"
  if not config.values.cache then return title, { "the setting cache is false" } end
  local invocation, reason = invocations.describe(argv)
  if not invocation then return title, { reason } end
  local entry = find(invocation)
  local search = not entry and checkouts.search(invocation, caches.current())
  local folder = search and checkouts.would_serve(search)
  if search and folder then
    local condition = search.checkout.proof and "unless its source uses its path, as by __FILE__"
    return "the command would hit, from the checkout " .. folder, { condition }
  end
  if not entry then return title, explain.miss(invocation) end
  return ("the command would hit %.12s %s"):format(core.hex(entry.key), entry.name), {}
end

--- Prints the answer and exits, since returning would have the command run.
---@param argv string[] the option, and then the command
function M.main(argv)
  table.remove(argv, 1)
  local ok, title, reasons = pcall(describe, argv)
  if ok then
    io.stdout:write(table.concat(core.flatten { title, reasons }, "\n  "), "\n")
  else
    io.stderr:write("kiln-cc: ", tostring(title), "\n")
  end
  os.exit(ok and 0 or 1, true)
end

return M
