-- Describes a call of kiln-cc, and gives its cache keys.
--
-- Reading a variable takes no system call, so the tracer cannot tell which ones a command used.
-- Every variable is therefore part of the key, unless the plugin kiln.plugins.compilers knows each
-- program that ran and what it reads. That is known only after the run. So an invocation has three
-- keys, a result is stored under the first that covers its inputs, and a lookup tries them all:
--
--   quiet      the arguments, the folder, the umask, and the variables that known programs read
--   printing   those, and the terminal and the variables that change only what is printed
--   whole      those, and every other variable, and the processor
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local environment = require "kiln.base.environment"
local native = require "kiln.front.cc.native"
local secrets = require "kiln.front.cc.secrets"

local M = {}

---@alias kiln.KeyLevel "quiet"|"printing"|"whole"

---@type kiln.KeyLevel[]
M.LEVELS = { "quiet", "printing", "whole" }
M.BACKEND = "cc" -- Entries are listed under this name.

local PLUGIN = "kiln.plugins.compilers"

-- These settings say only where results are kept and when commands run. If they were in a key,
-- asking why a command missed would make it miss, and no machines would share a script's result.
local UNKEYED = {
  KILN_CACHE_DIR = true,
  KILN_COMPILE = true,
  KILN_JOBS = true,
  KILN_MAX_ENTRIES = true,
  KILN_MAX_SIZE = true,
  KILN_REMOTE = true,
  KILN_REMOTE_CA = true,
  KILN_REMOTE_CERT = true,
  KILN_REMOTE_KEY = true,
  KILN_REMOTE_READ_ONLY = true,
  KILN_REMOTE_TIMEOUT = true,
  KILN_VERBOSE = true,
  KILN_WATCH = true,
}

---@class kiln.Invocation
---@field argv string[]
---@field folder string the real path of the current folder
---@field variables table<string, string> by name
---@field env string[] the same, as NAME=value in the caller's order
---@field keys table<kiln.KeyLevel, string> those that have been computed
---@field keyed? table<kiln.KeyLevel, string[]> the variables of each, once they are known

--- Loads a module of the plugin that knows the usual compilers.
---@param name string its name within the plugin
---@return any
function M.plugin(name)
  return require(PLUGIN .. "." .. name)
end

--- Tells the user how a command ended, if the setting verbose asks for that.
---@param name string
---@param text string
function M.tell(name, text)
  if config.values.verbose then io.stderr:write(("kiln-cc: %s: %s\n"):format(name, text)) end
end

--- Describes this process's invocation, or returns nil and why no key could cover it.
---@param argv string[]
---@return kiln.Invocation?
---@return string? reason
function M.describe(argv)
  local folder = core.cwd()
  if not folder then return nil, "the current folder has been removed" end
  local variables, env = {}, {}
  for variable in core.environment():gmatch "%Z+" do
    local name, value = variable:match "^([^=]*)=?(.*)$"
    if variables[name] then return nil, "a variable is set twice" end
    variables[name] = value
    table.insert(env, variable)
  end
  if not variables.PATH then return nil, "PATH is not set" end
  return { argv = argv, folder = folder, variables = variables, env = env, keys = {} }
end

--- A manifest says which programs PATH found, but only by their absolute paths. So a PATH with a
--- relative folder must be in the key.
---@param search_path string
---@return boolean
local function has_relative_folder(search_path)
  return (":" .. search_path .. ":"):find ":[^/]" ~= nil
end

--- Returns the first level of key that has a variable.
---@param name string
---@param value string
---@param invocation kiln.Invocation
---@return kiln.KeyLevel
local function level_of(name, value, invocation)
  if name == "PATH" then return has_relative_folder(value) and "quiet" or "whole" end
  local use = M.plugin("variables").variable(name, invocation)
  if use == "result" then return "quiet" end
  if use == "terminal" and math.max(select(2, native.streams())) >= 0 then return "printing" end
  return use == "messages" and "printing" or "whole"
end

--- Lists the variables that one level adds to the key, as NAME=value, sorted. Secrets are in no
--- key, and nor is the address of make's jobserver, which is new for each build.
---@param invocation kiln.Invocation
---@param level kiln.KeyLevel
---@return string[]
function M.variables(invocation, level)
  if invocation.keyed then return invocation.keyed[level] end
  local keyed = { quiet = {}, printing = {}, whole = {} }
  for name, value in pairs(invocation.variables) do
    if not (UNKEYED[name] or environment.is_secret(name) or secrets.is_credential(name)) then
      local list = keyed[level_of(name, value, invocation)]
      if name == "MAKEFLAGS" or name == "MFLAGS" then
        value = value:gsub("(%-%-jobserver%-%a+=)%S*", "%1")
      end
      table.insert(list, name .. "=" .. value)
    end
  end
  for _, list in pairs(keyed) do
    table.sort(list)
  end
  invocation.keyed = keyed
  return keyed[level]
end

---@return string
local function processor()
  return require("kiln.base.cpu").signature
end

--- What `kiln explain` calls each item of `key_parts`. It compares the others in detail.
---@type table<kiln.KeyLevel, (string|false)[]>
M.PART_NAMES = {
  quiet = { false, "the processor", false, "the current folder", "the umask", "the setting salt" },
  printing = {
    false,
    "whether standard output and error are one file",
    "the terminal of standard input",
    "the terminal of standard output",
    "the terminal of standard error",
  },
  whole = { false, "the processor" },
}

--- Lists what one level adds to the key.
---@param invocation kiln.Invocation
---@param level kiln.KeyLevel
---@return table
function M.key_parts(invocation, level)
  local variables = M.variables(invocation, level)
  if level == "whole" then return { variables, processor() } end
  if level == "printing" then
    local is_merged, input, output, errors = native.streams()
    return { variables, is_merged and "merged" or "", input, output, errors }
  end
  local cpu = M.plugin("variables").depends_on_cpu(invocation) and processor() or ""
  return { variables, cpu, invocation.argv, invocation.folder, native.umask(), config.values.salt }
end

--- Returns the hash of all that a level's key has, apart from the arguments and the folder.
---@param invocation kiln.Invocation
---@param level kiln.KeyLevel
---@param cpu? string stands for what the first level has of the processor
---@return string
local function prefix(invocation, level, cpu)
  local parts = M.key_parts(invocation, level)
  if level ~= "quiet" then
    return core.digest(prefix(invocation, level == "whole" and "printing" or "quiet", cpu), parts)
  end
  local variables, own_cpu, _, _, umask, salt = unpack(parts)
  return core.digest(M.BACKEND, variables, cpu or own_cpu, umask, salt)
end

--- Returns an invocation's key of one level. core/cc/prefixes.c makes the same key from a prefix.
---@param invocation kiln.Invocation
---@param level kiln.KeyLevel
---@return string
function M.key(invocation, level)
  invocation.keys[level] = invocation.keys[level]
    or core.digest(prefix(invocation, level), invocation.argv, invocation.folder)
  return invocation.keys[level]
end

--- Says whether the first two levels can depend on a variable's value. They can through the
--- settings too, and the level of a variable that names folders depends on its value.
---@param variable string as NAME=value
---@param invocation kiln.Invocation
---@return boolean
local function may_reach_known_levels(variable, invocation)
  local name = variable:match "^[^=]*"
  if name:find "^KILN_" or name:find "^XDG_C" or name == "HOME" then return true end
  if name == "PATH" or name == "PWD" then return true end
  return level_of(name, invocation.variables[name], invocation) ~= "whole"
end

--- Lets later commands in the same folder and environment hit without Lua (core/cc/prefixes.h).
--- Their arguments decide whether the processor is in their keys, so there are prefixes for both.
---@param invocation kiln.Invocation
---@param cache kiln.Cache
function M.remember_prefixes(invocation, cache)
  if config.values.verbose or native.has_prefixes(cache.store, invocation.folder) then return end
  local known, whole, mask = {}, {}, {}
  for _, cpu in ipairs { "", processor() } do
    for _, level in ipairs(M.LEVELS) do
      table.insert(level == "whole" and whole or known, prefix(invocation, level, cpu))
    end
  end
  for i, variable in ipairs(invocation.env) do
    mask[i] = may_reach_known_levels(variable, invocation) and "1" or "0"
  end
  local groups = core.encode { { table.concat(mask), known }, { ("1"):rep(#mask), whole } }
  local paths = core.encode { core.prefix .. "/lib/kiln/modules.pack", (config.user_path()) }
  native.remember_prefixes(cache.store, invocation.folder, groups, paths)
end

return M
