-- kiln's public interface. docs/lua.md describes it.
require "kiln.loader"

local backends = require "kiln.backends"
local cache = require "kiln.cache"
local config = require "kiln.config"
local core = require "kiln.core"
local engine = require "kiln.engine"
local errors = require "kiln.errors"
local events = require "kiln.events"
local files = require "kiln.files"
local futures = require "kiln.futures"
local library = require "kiln.library"
local plain = require "kiln.plain"
local tasks = require "kiln.tasks"

local kiln = {
  version = core.version,

  submit = engine.submit,
  wait = futures.wait,
  completed = futures.completed,
  task = tasks.start,

  backend = backends.register,
  steps = require("kiln.plan").steps,
  library = library.open,
  address = library.address,
  close = library.close,
  fail = errors.raise,

  hash = plain.hash,
  store = { get = cache.get, put = cache.put },
  which = files.which,
  files = { absolute = files.absolute, kind = files.kind, read = files.read_text },
  cpu = require "kiln.cpu",

  config = config.values,
  stats = events.stats,
  on = events.on,
}

--- Submits a request and waits for it.
---@param backend string
---@param request table
---@return kiln.Artifact
function kiln.build(backend, request)
  return engine.submit(backend, request):wait()
end

--- Submits a request, waits for it and loads it.
---@param backend string
---@param request table
---@return any
function kiln.load(backend, request)
  return kiln.build(backend, request):load()
end

return kiln
