-- kiln-cc puts kiln's cache under another build system: `kiln-cc COMPILER ARGUMENT...` restores
-- what that command did before, or else runs it and records what it does. Most hits never come here
-- (core/cli/cc/main.c). If this module returns or fails without a result, the command is run bare.
local caches = require "kiln.store"
local config = require "kiln.base.config"
local events = require "kiln.base.events"
local hits = require "kiln.front.cc.hits"
local invocations = require "kiln.front.cc.invocations"

local M = {}

--- A configure script takes anything on standard error for the compiler's complaint. So trouble
--- with the cache is left for `kiln cache stats` to report.
local function stay_silent() end

--- Leaves a command that cannot be looked up to be run bare, unless the settings forbid that.
---@param argv string[] the command
---@param reason string
local function decline(argv, reason)
  if config.values.compile == "never" then
    return require("kiln.front.cc.outcomes").refuse { reason }
  end
  invocations.tell(argv[1]:match "[^/]*$", "not cached: " .. reason)
end

--- A traced command prints to a pipe, in which an assembler or a linker cannot seek. They would
--- fail, and then remove their output's path.
---@param argv string[] the command
---@return boolean
local function names_own_output(argv)
  for _, word in ipairs(argv) do
    if word:find "/dev/stdout$" or word:find "/dev/fd/1$" or word:find "/proc/self/fd/1$" then
      return true
    end
  end
  return false
end

---@param argv string[] the command
local function run(argv)
  local invocation, reason = invocations.describe(argv)
  if names_own_output(argv) then
    invocation = nil
    reason = "an argument names standard output as a file"
  end
  if not invocation then
    require("kiln.store.counters").uncached(caches.for_misses(), assert(reason))
    return decline(argv, assert(reason))
  end
  invocations.remember_prefixes(invocation, caches.current())
  for _, cache in ipairs(caches.readable()) do
    if hits.serve(invocation, cache) then return end
  end
  collectgarbage "restart"
  require("kiln.front.cc.miss").handle(invocation, caches.for_misses())
end

---@param argv string[] the command
local function run_if_enabled(argv)
  if not config.values.verbose then events.show_warning = stay_silent end
  if not config.values.cache then return decline(argv, "the setting cache is false") end
  run(argv)
end

--- A mistake in the settings is the user's to mend, and so is shown.
---@param argv string[] the command
function M.main(argv)
  if argv[1] == "--explain" then return require("kiln.front.cc.dry_run").main(argv) end
  local ok, failure = pcall(run_if_enabled, argv) ---@type boolean, any
  if ok then return end
  local is_about_cache = type(failure) == "table" and failure.kind == "system"
  if not is_about_cache then error(tostring(failure), 0) end
  decline(argv, failure.message)
end

return M
