-- Holds the functions through which Lua reaches libkiln. They are written in
-- core/embed/interpreter, and kiln.front.embed puts them here when the engine opens.

--- The number of a form of kiln__ending, which core/embed/interpreter.h describes.
---@alias kiln.HostForm integer

---@class kiln.HostLink
---@field receive fun(revive: function): string, ... Returns the verb and the arguments of the
---message that is being handled. `revive` is as for `core.decode_message`.
---@field finish fun(address: lightuserdata, form: kiln.HostForm, bytes: string) Ends a kiln_job.
---@field call_back fun(call: string): string Calls a kiln_callback, and returns its reply.
---@field on_fork_locks fun() Has libkiln's handlers for a fork run before a new library's.
---@field encode fun(value: any, replace: kiln.HostReplacer, tables?: table): string?
---Does the work of `encode` in kiln.front.embed.values. It returns nil for what is not plain data.
local M = {}

M.ENCODED = 0
M.TEXT = 1
M.FAILURE = 2

return M
