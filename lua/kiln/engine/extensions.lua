-- Optional features join a request's path here, so that the engine need not name them. A resolver
-- sees a request before it is planned, and a remote takes a cache miss before it is built locally.
-- kiln.lua registers one of each: a bundle is a resolver, and a remote cache is a remote.
-- Each is registered as a function that selects it, so its code is loaded only if it is used.
local M = {}

---@alias kiln.Build fun(backend: kiln.Backend, request: kiln.Request): kiln.Artifact

---@class kiln.Resolver
---@field request fun(backend: kiln.Backend, request: kiln.Request, build: kiln.Build): any
---Returns a request's artifact, which it either has itself or gets by calling `build`.
---@field has fun(backend: kiln.Backend, request: kiln.Request): boolean
---Says whether it would answer a request itself.
---@field is_serving fun(): boolean
---Says whether it is meant to answer requests, and not only to observe them, as a recording does.
---If so, preparing to compile them would be a waste.

--- The first two methods return a future of a kiln.Reply. Its `record` is the entry, which is then
--- in the local cache, or is "" if `fetch` found nothing.
---@class kiln.Remote
---@field submit fun(self: any, priority: number, job: string, first?: string): kiln.ReplyFuture
---Fetches a job's entry, or else builds the job locally and shares the entry. `job` is the job's
---message, and `first` that of a job to build before it, as kiln.engine.messages encodes them.
---@field fetch fun(self: any, key: string, path: string, declared: boolean, to?: string): any
---Fetches an entry, and builds nothing. `path` and `declared` are as in kiln.Query. With `to`, it
---fetches the entries that would be valid in that checkout, and its reply tells nothing.
---@field share fun(self: any, key: string, variant: string) Uploads an entry in the background.

local resolver_selectors = {} ---@type (fun(): kiln.Resolver?)[]
local remote_selectors = {} ---@type (fun(cache: kiln.Cache): kiln.Remote?)[]

-- Every cache hit asks for the resolver, and the answer changes only with the settings.
local resolvers = setmetatable({}, { __mode = "k" }) ---@type table<kiln.Context, any>

---@param selector fun(): kiln.Resolver? returns the resolver if the settings enable it
function M.add_resolver(selector)
  table.insert(resolver_selectors, selector)
  resolvers = setmetatable({}, { __mode = "k" })
end

---@param selector fun(cache: kiln.Cache): kiln.Remote? returns the remote if the settings name one
function M.add_remote(selector)
  table.insert(remote_selectors, selector)
end

---@param selectors function[]
---@return any selected by the first selector that selects anything, or false
local function first_selected(selectors, ...)
  for _, selector in ipairs(selectors) do
    local selected = selector(...)
    if selected then return selected end
  end
  return false
end

--- Returns the resolver that the current settings enable, if any.
---@param context kiln.Context the current context
---@return kiln.Resolver|false
function M.resolver(context)
  if resolvers[context] == nil then resolvers[context] = first_selected(resolver_selectors) end
  return resolvers[context]
end

--- Returns the remote that the current settings put behind a local cache, if any.
---@param cache kiln.Cache
---@return kiln.Remote|false
function M.remote(cache)
  return first_selected(remote_selectors, cache)
end

return M
