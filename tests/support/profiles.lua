-- Runs commands as a sandbox's profile would, with some system calls refused.
local disk = require "support.disk"
local process = require "support.process"

local M = {}

--- The calls that Docker's default profile refuses to a container with no extra capability, of
--- those that a compiler or a library might try. It gives ENOSYS for clone3, and EPERM for these.
M.DOCKER = "unshare,setns,personality,kcmp,pidfd_getfd,io_uring_setup,io_uring_enter,"
  .. "io_uring_register,mount,bpf,perf_event_open,userfaultfd,fanotify_init,open_by_handle_at,"
  .. "keyctl,get_mempolicy,set_mempolicy,mbind,move_pages"

--- Returns a wrapper for box:run, under which some calls fail.
---@param failure "EPERM"|"ENOSYS"
---@param calls string their names, with commas between
---@param inner? string[] a wrapper to run inside this one
---@return string[]
function M.refusing(box, failure, calls, inner)
  local program = box:path "refusing"
  if not disk.exists(program) then
    process.run { "gcc", disk.root .. "/tests/support/refusing.c", "-o", program }
  end
  return { program, failure, calls, unpack(inner or {}) }
end

--- Returns a command that runs under a wrapper.
function M.under(wrapper, ...)
  local argv = { unpack(wrapper) }
  for _, word in ipairs { ... } do
    table.insert(argv, word)
  end
  return argv
end

return M
