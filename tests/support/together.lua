-- Makes requests wait together, so that whether they form a group does not depend on timing.
local kiln = require "kiln"
local probe = require "support.probe"

--- Calls `start` while every slot is taken, and returns the list of futures that it returns.
return function(start)
  local gate = probe.gate():shut()
  local blocker = kiln.task(kiln.run, { "sh", "-c", gate.command, alone = true, priority = 1 })
  gate:await(blocker)
  local futures = start()
  futures[1]:try(0.1) -- Keys that have entries are looked up before they are sent.
  gate:open()
  blocker:wait()
  return futures
end
