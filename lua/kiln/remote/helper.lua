-- The courier: a process between a host and its runner, which asks the fleet before it builds, and
-- shares what it has built. So no client library is in the host, and a busy host holds nobody up.
-- It takes a runner's messages (core/runner/messages.h), and kiln.remote has the rest.
local caches = require "kiln.store"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local dockets = require "kiln.remote.lease_queue"
local futures = require "kiln.async.futures"
local leases = require "kiln.remote.leases"
local links = require "kiln.remote.connection"
local loop = require "kiln.async.loop"
local native = require "kiln.remote.native"
local plain = require "kiln.base.plain"
local pool = require "kiln.engine.runner"
local shelves = require "kiln.remote.client"

local M = {}

local QUIET, GATHER_MAX = 0.003, 0.05 -- A batch has ended when the host is silent for so long.
local POLL_LEAST, POLL_WAITING, POLL_MOST, POLLED_MAX = 0.03, 0.25, 2, 256
local WAIT_MAX = 900 -- After so long, a key that nobody has shared is built here.
local UPLOAD_BYTES, FAREWELL_SECONDS = 16 * 2 ^ 20, 4
local SHUFFLE_SECONDS = 10 -- Requests that are closer than this may be built in any order.
local JOB_KEY, JOB_PATH, JOB_TIMEOUT, JOB_WATCH, JOB_ELSEWHERE = 1, 8, 11, 14, 18
local FROM_REMOTE = 2
local NONE = {}

---@class kiln.Errand: kiln.Claim
---@field id number
---@field priority number
---@field order number among those of one priority; it differs from node to node
---@field main? string the job; none if it is only to be looked for
---@field first? string
---@field docket kiln.Docket
---@field patience number how long it waits for other nodes
---@field takes_declared boolean
---@field future? kiln.Future once it is with the runner
---@field is_closed? boolean whether it has been answered or cancelled

---@class kiln.Courier
---@field cache kiln.Cache
---@field link kiln.Link
---@field shelf kiln.Shelf
---@field leases kiln.Leases
---@field errands table<number, kiln.Errand> by id
---@field fresh kiln.Errand[]
---@field near kiln.Docket
---@field far kiln.Docket of jobs whose work is done elsewhere
---@field uploads { key: string, record: string?, hold: kiln.Pin }[]
---@field poll_after number
---@field polled number
---@field last_busy number
local Courier = {}
Courier.__index = Courier

---@param errand kiln.Errand
---@param answer string
function Courier:reply(errand, answer)
  self.errands[errand.id], errand.is_closed = nil, true
  native.post(core.encode { errand.id, answer })
end

---@param errand kiln.Errand
---@param record string
---@param source integer
function Courier:reply_with(errand, record, source)
  self:reply(errand, core.encode { record, source, 0, 0, 0, core.now() })
end

--- Releases the key's lease, once any record of it has been uploaded.
---@param key string
---@param record? string
function Courier:share(key, record)
  table.insert(self.uploads, { key = key, record = record, hold = self.cache.store:pin(key) })
end

local VERBS = {} ---@type table Each is called as a method of the courier.

function VERBS:configure(jobs, memory, idle, _, remote)
  config.assign_all({ jobs = jobs, memory = memory, idle = idle }, "the host")
  self.near.width = jobs
  if self.link then return end
  self.link = links.new(plain.restore(remote), function(message)
    native.post(core.encode { 0, message })
  end)
  self.shelf, self.leases = shelves.new(self.link, self.cache.store), leases.new(self.link)
end

function VERBS:fetch(id, key, search_path, takes_declared)
  local errand = {
    id = id,
    key = key,
    search_path = search_path,
    takes_declared = takes_declared == 1,
    seen = {},
    holders = {},
  }
  self.errands[id], self.fresh[#self.fresh + 1] = errand, errand
end

function VERBS:submit(id, priority, main, first)
  local job = core.decode(main)
  VERBS.fetch(self, id, job[JOB_KEY], job[JOB_PATH], 1 - job[JOB_WATCH])
  local errand = self.errands[id]
  errand.priority, errand.main, errand.first = priority, main, first
  errand.order = core.now() + math.random() * SHUFFLE_SECONDS
  errand.patience = math.min(job[JOB_TIMEOUT], WAIT_MAX)
  errand.docket = job[JOB_ELSEWHERE] > 0 and self.far or self.near
  if errand.docket == self.far then self.far.width = job[JOB_ELSEWHERE] end
end

function VERBS:share(id, key, variant)
  for _, record in ipairs(core.decode(self.cache.store:records(key))) do
    if self.cache.store:describe(record).variant == variant then self:share(key, record) end
  end
  self:reply_with({ id = id }, "", 0)
end

function VERBS:cancel(id)
  local errand = self.errands[id]
  if not errand then return end
  self.errands[id], errand.is_closed = nil, true
  if errand.future then errand.future:cancel() end
end

--- Takes the host's messages, for as long as they keep coming. Returns false if it has gone.
---@return boolean
function Courier:listen()
  local start = core.now()
  while true do
    local message, is_lost =
      native.receive(self.fresh[1] and core.now() - start < GATHER_MAX and QUIET or 0)
    if not message then return not is_lost end
    local words = core.decode(message)
    self.last_busy = core.now()
    VERBS[words[1]](self, unpack(words, 2))
  end
end

--- Answers those errands whose indexes bring a valid entry, and gives the others that are open.
---@param errands kiln.Errand[]
---@return kiln.Errand[]
function Courier:import(errands)
  local store, rest, settings = self.cache.store, {}, self.link.settings
  self.shelf:import(errands)
  local queries, position_of = {}, {}
  for _, errand in ipairs(errands) do
    if errand.has_news then
      table.insert(queries, errand)
      position_of[errand] = #queries
    end
  end
  local hits = queries[1] and store:lookup(queries) or {}
  for _, errand in ipairs(errands) do
    local record = hits[position_of[errand]]
    if record then
      self.poll_after = POLL_LEAST
      self:reply_with(errand, record, FROM_REMOTE)
      if errand.is_ours then self:share(errand.key) end
    end
    errand.has_news = nil
    if not errand.is_closed then table.insert(rest, errand) end
  end
  if #rest < #errands then store:keep_within(settings.max_size, settings.max_entries) end
  return rest
end

--- The remote's older text would replace one that is still to go there.
---@param errands kiln.Errand[]
function Courier:upload_texts_before(errands)
  local is_fetched = {}
  for _, errand in ipairs(errands) do
    is_fetched[errand.key] = not errand.main
  end
  for i = #self.uploads, 1, -1 do
    while self.uploads[i] and is_fetched[self.uploads[i].key] do
      self:upload_some()
    end
  end
end

function Courier:look_up_fresh()
  local errands, getters = self.fresh, {}
  self.fresh = {}
  self:upload_texts_before(errands)
  for i, errand in ipairs(errands) do
    getters[i] = shelves.getter("index", errand.key)
  end
  self.link:exchange(getters)
  for i, errand in ipairs(errands) do
    errand.index = getters[i].answer
  end
  for _, errand in ipairs(self:import(errands)) do
    if errand.main then
      table.insert(errand.docket.waiting, errand)
    else
      self:reply_with(errand, "", 0)
    end
  end
  self.near:sort()
  self.far:sort()
  self.polled, self.poll_after = core.now(), POLL_LEAST
end

---@param errand kiln.Errand
function Courier:build(errand)
  errand.future = pool.order(self.cache, errand.priority, errand.main, errand.first)
  errand.docket.running[errand] = true
  local function notify(_, future)
    local answer, failure = future:try()
    -- The runner keeps dying. The host starts anew, or gives up and says so.
    if failure and failure.kind ~= "cancelled" then os.exit(1) end
    errand.docket.running[errand] = nil
    self:share(errand.key, answer and answer.record)
    if not answer then return end
    self:reply(errand, answer.encoded)
  end
  futures.subscribe(errand.future, { notify = notify })
end

--- Returns whether to try again at once.
---@param docket kiln.Docket
---@return boolean
function Courier:start_some(docket)
  local unleased, claims = docket:choose(self.link:is_writable())
  for _, errand in ipairs(unleased) do
    self:build(errand)
  end
  if not claims[1] then return false end
  self.leases:claim(claims)
  for _, errand in ipairs(self:import(claims)) do
    if not errand.holder then self:build(errand) end
  end
  return true
end

--- Looks again for what others may be building. Returns the seconds until that is next due.
---@return number
function Courier:poll()
  local some, interval = {}, math.min(self.poll_after, POLL_MOST)
  self.near:list_foremost(POLLED_MAX, some)
  self.far:list_foremost(POLLED_MAX, some)
  if not some[1] then return math.huge end
  for _, errand in ipairs(some) do
    if errand.holder then interval = math.min(interval, POLL_WAITING) end
  end
  local left = self.polled + interval - core.now()
  if left > 0 then return left end
  self.poll_after = self.poll_after * 2
  self.leases:survey(some)
  self:import(some)
  self.polled = core.now()
  return 0
end

--- A few megabytes at a time, so that leases are renewed and the host is heard in between.
function Courier:upload_some()
  local records, keys, holds, bytes = {}, {}, {}, 0
  while self.uploads[1] and bytes < UPLOAD_BYTES do
    local upload = table.remove(self.uploads, 1)
    records[#records + 1], keys[#keys + 1], holds[#holds + 1] =
      upload.record, upload.key, upload.hold
    bytes = bytes + (upload.record and self.cache.store:describe(upload.record).bytes or 0)
  end
  if self.link:is_writable() then self.shelf:export(records) end
  self.leases:release(keys)
  for _, hold in ipairs(holds) do
    hold:release()
  end
end

--- Does what is due. Gives the seconds until more is, and the runner's descriptor.
---@return number
---@return integer[]
function Courier:work()
  if self.fresh[1] then self:look_up_fresh() end
  loop.step()
  if self.uploads[1] then self:upload_some() end
  local is_eager = self:start_some(self.near) or self:start_some(self.far) or self.uploads[1]
  local seconds = is_eager and 0 or self:poll()
  return math.min(seconds, self.leases:renew()), { select(2, loop.step()) }
end

--- The host waits a little longer than this for its courier to end.
function Courier:wind_down()
  native.end_within(FAREWELL_SECONDS)
  loop.step()
  for id in pairs(self.errands) do
    VERBS.cancel(self, id)
  end
  while self.uploads[1] do
    self:upload_some()
  end
end

--- Works, and waits for more. It stays while the remote is down, since another courier would wait
--- for that again.
---@return boolean whether it has been idle for long enough to go
function Courier:take_turn()
  local seconds, descriptors = math.huge, NONE
  if self.link then
    seconds, descriptors = self:work()
  end
  local has_unsent = native.wait(self.uploads[1] and 0 or seconds, unpack(descriptors))
  local is_down = self.link and not self.link:is_up()
  if has_unsent or next(self.errands) or self.uploads[1] or is_down then
    self.last_busy = core.now()
  end
  return core.now() - self.last_busy > config.values.idle
end

---@param folder string
---@param host string its process
function M.main(folder, host)
  config.assign_all({ cache_dir = folder }, "the host")
  pool.customer = tonumber(host)
  local noise = core.hex(core.digest(core.pid(), core.now()))
  math.randomseed(tonumber(noise:sub(1, 12), 16))
  local self = setmetatable({
    cache = caches.current(),
    errands = {},
    fresh = {},
    near = dockets.new(),
    far = dockets.new(),
    uploads = {},
    last_busy = core.now(),
  }, Courier)
  while self:listen() do
    if self:take_turn() then break end
  end
  self:wind_down()
end

return M
