-- Declares kiln's own settings, with their types and defaults. `kiln config` and the man page show
-- the `doc` of each, and docs/reference/settings.md lists them too.
local files = require "kiln.base.files"

---@return string
local function default_cache_dir()
  return files.user_folder("XDG_CACHE_HOME", ".cache") or ""
end

--- The declaration of a setting, by kiln or by a backend.
---@class kiln.Setting
---@field type string one of the types in types.lua
---@field doc string a phrase that says what the setting means
---@field choices? string[] the only values that it may have
---@field is_secret? boolean whether its value is kept out of reports and entries
---@field default any a value, or a function that gives it when first needed

---@type table<string, kiln.Setting>
return {
  cache_dir = { type = "path", default = default_cache_dir, doc = "where the cache is" },
  cache = { type = "boolean", default = true, doc = "false builds afresh, in a temporary cache" },
  keep_sources = {
    type = "boolean",
    default = true,
    doc = "whether debug information names a copy, in the cache, of a source given as text",
  },
  salt = { type = "string", default = "", doc = "text that goes into every key" },
  compile = {
    type = "string",
    default = "auto",
    choices = { "auto", "never" },
    doc = "never turns a cache miss into an error that explains it",
  },
  tune = {
    type = "string",
    default = "auto",
    choices = { "auto", "never" },
    doc = "never uses only stored winners, and measures nothing",
  },
  progress = {
    type = "boolean",
    default = true,
    doc = "whether long waits show a bar on a terminal",
  },
  verbose = { type = "boolean", default = false, doc = "whether to show commands and output" },
  keep_scratch = {
    type = "path",
    doc = "a folder for copies of scratch folders; all is built anew",
  },
  trace = { type = "path", doc = "a file to write a Chrome trace to; %p is the process id" },
  compile_commands = {
    type = "path",
    doc = "a compile_commands.json to write; %p is the process id",
  },
  max_size = { type = "size", default = 5 * 2 ^ 30, doc = "the most that the cache holds" },
  max_entries = { type = "count", default = 200000, doc = "the most entries in the cache" },
  jobs = {
    type = "count",
    default = function()
      return require("kiln.base.machine").cores()
    end,
    doc = "the most compiles at once, among all users of the cache",
  },
  memory = {
    type = "size",
    default = function()
      return math.floor(require("kiln.base.machine").memory() * 0.8)
    end,
    doc = "the memory budget for this process's compiles",
  },
  timeout = { type = "seconds", default = 3600, doc = "the limit for a request without one" },
  idle = { type = "seconds", default = 30, doc = "how long the runner outlives its last job" },
  watch = { type = "boolean", default = true, doc = "whether to trace the files that steps read" },
  precompile_after = {
    type = "number",
    default = 4,
    doc = "seconds of compiling after which kiln-cc may precompile headers",
  },
  remote = { type = "string", is_secret = true, doc = "the URL of a cache that machines share" },
  remote_read_only = { type = "boolean", default = false, doc = "whether to only read the remote" },
  remote_token = {
    type = "string",
    is_secret = true,
    doc = "the remote's password or bearer token",
  },
  remote_secret = { type = "string", is_secret = true, doc = "the key that signs remote entries" },
  remote_ca = { type = "path", doc = "the CA certificates to trust for the remote" },
  remote_cert = { type = "path", doc = "the client certificate to show the remote" },
  remote_key = { type = "path", doc = "the private key of remote_cert" },
  remote_timeout = { type = "seconds", default = 3, doc = "the time limit for a remote call" },
  remote_lease = {
    type = "seconds",
    default = 15,
    doc = "how long to wait for a build on a node that has died",
  },
  bundle = { type = "path", doc = "a bundle to serve requests from" },
  record = { type = "path", doc = "where `kiln bundle record` collects what is used" },
  pass_env = { type = "names", default = {}, doc = "variables for every step, in the key" },
  secret_env = { type = "names", default = {}, doc = "variables kept out of keys and logs" },
  plugin_path = { type = "paths", default = {}, doc = "folders of backends and remote stores" },
  python = {
    type = "string",
    default = os.getenv "KILN_DEFAULT_PYTHON" or "python3", -- `python -m kiln` sets the variable.
    doc = "the Python that workers run in",
  },
  max_libraries = { type = "count", default = 10000, doc = "the most libraries loaded at once" },
}
