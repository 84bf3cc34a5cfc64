-- Steps that make unusual system calls, and the conditions that some of their tests need.
local disk = require "support.disk"
local posix = require "support.posix"
local process = require "support.process"

local M = {}

--- Compiles calls.c into the current folder, where a script finds it as $BOX/calls.
function M.install()
  process.run { "gcc", "-D_GNU_SOURCE", disk.root .. "/tests/support/calls.c", "-o", "calls" }
end

---@param argv string[]
---@return boolean
function M.can_run(argv)
  return process.start({ "env", unpack(argv) }):wait().status == 0
end

--- Whether kiln can be run as other users. They cannot reach a checkout in root's home folder.
M.is_root = posix.unistd.geteuid() == 0
  and M.can_run { "setpriv", "--reuid=1", "test", "-x", disk.kiln }

--- Makes an `it` whose tests are pending unless `is_possible`.
---@param it function
---@param pending function
---@param is_possible boolean
---@param lack string
---@return fun(name: string, test: function)
function M.optional(it, pending, is_possible, lack)
  return function(name, test)
    if is_possible then return it(name, test) end
    pending(("optional: %s (needs %s)"):format(name, lack))
  end
end

--- Builds a script in a new kiln, under a command. Gives its report, and then "replayed" if it was.
---@param box table
---@param wrapper string[]
---@param script string
---@return string
function M.build_under(box, wrapper, script)
  local text = [[
    local probe = require "support.probe"
    local future = probe.submit(arg[1])
    local _, failure = future:try()
    local is_replayed = failure and failure.message:find "%(replayed"
    print(probe.report(future) .. (is_replayed and " replayed" or ""))]]
  return box:run(text, { wrapper = wrapper, arguments = { script } })
end

return M
