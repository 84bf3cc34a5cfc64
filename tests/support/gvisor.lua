-- Runs commands under gVisor. KILN_TEST_RUNSC names another runsc than the one on PATH.
local disk = require "support.disk"
local kiln = require "kiln"
local process = require "support.process"

local M = {}

local RUNSC = kiln.which(os.getenv "KILN_TEST_RUNSC" or "runsc")

-- runsc's own flags, and those of its command `do`, for each way to mount the host's files.
local MOUNTS = {
  overlay = { "do" }, -- What the sandbox writes is gone when it ends.
  exclusive = { "do", "--force-overlay=false" },
  volume = { "--file-access=shared", "do", "--force-overlay=false" },
}
local NO_OVERLAY = "--overlay2=none"

--- The words that run a command in a new sandbox, which has no network.
---@param state string a folder for runsc's own files
---@param mount "overlay"|"exclusive"|"volume"
---@param ... string the command, or its first words
---@return string[]
function M.wrapper(state, mount, ...)
  local words = { RUNSC, "--root=" .. state, "--network=none", "--ignore-cgroups" }
  if mount ~= "overlay" then table.insert(words, NO_OVERLAY) end
  for _, list in ipairs { MOUNTS[mount], { ... } } do
    for _, word in ipairs(list) do
      table.insert(words, word)
    end
  end
  return words
end

--- Why no test can run under gVisor here, or nil.
---@return string?
function M.lacking()
  if jit.arch ~= "x64" then return "optional: gVisor can be traced only on x86-64" end
  if not RUNSC then return "needs runsc" end
  local state = disk.temporary_folder()
  local status = process.start(M.wrapper(state, "overlay", "true")):wait().status
  disk.remove(state)
  return status ~= 0 and "optional: runsc cannot start a sandbox here" or nil
end

return M
