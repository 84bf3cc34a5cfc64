-- Some tools keep state between runs, which would make every build a miss if it were a dependency.
-- A plan names such state in two fields: `caches`, for folders that kiln keeps on the tool's behalf
-- (core/store/tool_cache.h), and `noise`, for paths that kiln ignores. This file checks both.
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local parts = require "kiln.engine.plan.parts"
local plain = require "kiln.base.plain"

local M = {}

--- How a plan declares a tool cache. It needs `env` or `link`.
---@class kiln.ToolCache
---@field env? string a variable to set to the folder's path
---@field link? string a name in the scratch folder, to make a link to the folder
---@field shared? boolean whether the tool lets several builds use one folder at once

--- The two fields once they are checked.
---@class kiln.ToolState
---@field caches string[][] the tool caches, as in core/runner/messages.h
---@field noise string[] absolute paths, in which "*" stands for any part of a name
---@field env table the plan's variables, which now drop those that the tool caches set

local CACHE_FIELDS = { env = "string", link = "string", shared = "boolean" }
local NAME_SIZE_MAX = 100
local NONE = {}

---@param name any the tool cache's
---@param format string
local function mistake(name, format, ...)
  errors.raise("plugin", "caches: '%s' " .. format, name, ...)
end

---@param name any
---@param cache kiln.ToolCache
local function check_cache(name, cache)
  if type(name) ~= "string" or not name:find "^%w[%w_.+-]*$" or #name > NAME_SIZE_MAX then
    mistake(name, "is not a short, plain name; the field maps such names to tool caches")
  end
  parts.check_fields(("the tool cache '%s'"):format(name), cache, CACHE_FIELDS)
  if not (cache.env or cache.link) then
    mistake(name, "needs an env or a link, for the tool to find it by")
  end
  if cache.env and (cache.env == "PATH" or not cache.env:find "^[^=%z]+$") then
    mistake(name, "cannot have '%s' as its variable", cache.env)
  end
end

--- Checks that a link is in the way of no staged file, which would be written into the tool cache.
---@param name string
---@param link string
---@param staged table<string, any>
local function check_link(name, link, staged)
  parts.names(link, "caches")
  for file in pairs(staged) do
    if (file .. "/"):sub(1, #link + 1) == link .. "/" then
      mistake(name, "has the link %s, where the file %s is staged", link, file)
    end
  end
end

---@param env table in the form of a plan's `env`
---@param variable string
---@return boolean
local function mentions(env, variable)
  for _, passed in ipairs(env) do
    if passed == variable then return true end
  end
  return env[variable] ~= nil
end

--- Checks a plan's `caches` and `noise`.
---@param plan kiln.Plan
---@param request kiln.Request
---@param salt string the setting, a change of which gives the tools new folders too
---@return kiln.ToolState
function M.check(plan, request, salt)
  local caches = plan.caches or NONE
  if type(caches) ~= "table" then errors.raise("plugin", "caches must be a table, by name") end
  for name, cache in pairs(caches) do
    check_cache(name, cache)
  end
  local state = {
    caches = {},
    noise = parts.paths(plan.noise, request.cwd, "noise"),
    env = plain.copy(plan.env or NONE),
  }
  for i, name in ipairs(plain.sorted_keys(caches)) do
    local cache = caches[name]
    local variable = cache.env
    local link = cache.link
    if link then check_link(name, link, plan.files or NONE) end
    if variable then
      if mentions(state.env, variable) or mentions(request.env or NONE, variable) then
        mistake(name, "sets the variable %s, which is given another value too", variable)
      elseif plan.worker then
        mistake(name, "needs a link, not an env: a worker's variables outlast a job")
      end
      state.env[variable] = false
    end
    local sharing = cache.shared and "shared" or ""
    local identity = core.digest("tool cache", name, sharing, salt)
    state.caches[i] = { name, identity, sharing, variable or "", link or "" }
  end
  return state
end

--- Turns paths into the patterns that the recorder takes. The recorder sees only paths with no
--- links in them, so links are resolved as far as each path exists.
---@param noise string[]
---@return string[] patterns for fnmatch(3)
function M.patterns(noise)
  local patterns = {}
  for i, path in ipairs(noise) do
    local known = path:gsub("/+$", "")
    local rest = ""
    while known ~= "" and not core.real_path(known) do
      local parent, name = known:match "^(.*)(/.*)$"
      known = parent
      rest = name .. rest
    end
    local resolved = (core.real_path(known) or ""):gsub("[*?[\\]", "\\%0")
    patterns[i] = resolved .. rest:gsub("[?[\\]", "\\%0")
  end
  return patterns
end

return M
