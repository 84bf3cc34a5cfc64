-- The settings of kiln itself. docs/reference/settings.md lists them too.
local files = require "kiln.base.files"

---@return string
local function default_cache_dir()
  return files.user_folder("XDG_CACHE_HOME", ".cache") or ""
end

---@class kiln.Setting
---@field type string
---@field doc string
---@field choices? string[]
---@field is_secret? boolean whether its value is kept out of reports and entries
---@field default any a value, or a function that gives it when first needed

---@type table<string, kiln.Setting>
return {
  cache_dir = { type = "path", default = default_cache_dir, doc = "where the cache is" },
  cache = { type = "boolean", default = true, doc = "false builds everything afresh, elsewhere" },
  salt = { type = "string", default = "", doc = "text that goes into every key" },
  compile = {
    type = "string",
    default = "auto",
    choices = { "auto", "never" },
    doc = "never makes a miss an error that explains it",
  },
  tune = {
    type = "string",
    default = "auto",
    choices = { "auto", "never" },
    doc = "never looks winners up, and measures nothing",
  },
  progress = {
    type = "boolean",
    default = true,
    doc = "whether long waits show a bar on a terminal",
  },
  trace = { type = "path", doc = "a file to write a Chrome trace to; %p is the process id" },
  max_size = { type = "size", default = 5 * 2 ^ 30, doc = "the most that the cache holds" },
  max_entries = { type = "count", default = 200000, doc = "the most entries that it holds" },
  jobs = {
    type = "count",
    default = function()
      return require("kiln.base.machine").cores()
    end,
    doc = "compiles at once, among all users of the cache",
  },
  memory = {
    type = "size",
    default = function()
      return math.floor(require("kiln.base.machine").memory() * 0.8)
    end,
    doc = "the budget for this process's compiles",
  },
  timeout = { type = "seconds", default = 3600, doc = "for a request that sets none" },
  idle = { type = "seconds", default = 30, doc = "how long the runner outlives its last job" },
  watch = { type = "boolean", default = true, doc = "whether to watch what steps read" },
  remote = { type = "string", is_secret = true, doc = "the URL of a cache that machines share" },
  remote_read_only = { type = "boolean", default = false, doc = "whether never to write to it" },
  remote_token = { type = "string", is_secret = true, doc = "its password or bearer token" },
  remote_secret = { type = "string", is_secret = true, doc = "what its entries are signed with" },
  remote_ca = { type = "path", doc = "certificates to trust for it, in place of the system's" },
  remote_timeout = { type = "seconds", default = 3, doc = "how long it may take to answer" },
  remote_lease = {
    type = "seconds",
    default = 15,
    doc = "how long a dead node's keys are waited for",
  },
  bundle = { type = "path", doc = "a sealed bundle to serve requests from" },
  record = { type = "path", doc = "where `kiln bundle record` collects what is used" },
  pass_env = { type = "names", default = {}, doc = "variables that every step gets, keyed" },
  secret_env = { type = "names", default = {}, doc = "the same, but unkeyed and unlogged" },
  plugin_path = { type = "paths", default = {}, doc = "folders of backends and remote stores" },
  python = { type = "string", default = "python3", doc = "the Python that workers run in" },
  max_libraries = { type = "count", default = 10000, doc = "the most libraries loaded at once" },
}
