-- Runs a command of kiln-cc by a shortcut, if the plugin offers one. A shortcut is another command
-- with the same effects, such as a compile with a precompiled header. It counts only if it succeeds
-- in silence and the plugin accepts it. Otherwise nothing of it shows, and the real command runs.
local core = require "kiln.base.core"
local invocations = require "kiln.front.cc.invocations"
local native = require "kiln.front.cc.native"
local plain = require "kiln.base.plain"
local runs = require "kiln.front.cc.runs"

local M = {}

---@class kiln.CommandShortcut
---@field argv fun(scratch: string): string[] gives the command, which may use that folder
---@field launcher string a program that only starts the others, and so is not reviewed
---@field conclude fun(scratch: string, has_succeeded: boolean): boolean
---Says whether the effects are the real command's, and otherwise removes any that are wrong.

---@class kiln.ShortcutOffer
---@field shortcut? kiln.CommandShortcut
---@field preparation? fun(seconds: number): string[]?
---Is told how long the real command took, and may give a command that prepares a later shortcut.

--- Returns the shortcut's run, or nil if the real command must be run.
---@param shortcut kiln.CommandShortcut
---@param cache kiln.Cache
---@param real kiln.RunSpec
---@return kiln.Run?
local function try(shortcut, cache, real)
  local folder = cache.store:scratch()
  local scratch = folder and folder .. "/shortcut"
  if not (scratch and core.make_parents(scratch .. "/any")) then return nil end
  local spec = plain.copy(real)
  spec.argv = shortcut.argv(scratch)
  spec.scratch = scratch
  spec.holds_output = true
  local run = runs.run(cache, spec)
  local is_accepted = shortcut.conclude(scratch, run.has_succeeded and not run.has_printed)
  core.remove(scratch)
  if not (is_accepted or run.was_signalled) then
    run.native:discard()
    return nil
  end
  run.native:adopt_status()
  local launcher = core.real_path(shortcut.launcher)
  for i = #run.programs, 1, -1 do
    if run.programs[i] == launcher then table.remove(run.programs, i) end
  end
  return run
end

--- Runs an invocation's command in the quickest way.
---@param invocation kiln.Invocation
---@param cache kiln.Cache
---@param spec kiln.RunSpec the real command's
---@return kiln.Run
function M.run(invocation, cache, spec)
  local offer = invocations.plugin("headers").offer(invocation) or {} ---@type kiln.ShortcutOffer
  local run = offer.shortcut and try(offer.shortcut, cache, spec) or runs.run(cache, spec)
  local is_clean = run.has_succeeded and not run.has_printed and not run.uncacheable_reason
  local argv = is_clean and offer.preparation and offer.preparation(run.seconds)
  -- Only a program that the plugin knows may be run with flags that its caller never gave.
  if argv and invocations.plugin("review").review(invocation, run).is_known then
    native.detach(core.encode(argv))
  end
  return run
end

return M
