-- The courier: a process between a host and its runner, which asks the fleet before it builds, and
-- shares what it has built. So no client library is in the host, and a busy host holds nobody up.
-- It takes a runner's messages (core/runner/messages.h), and kiln.remote has the rest.
local caches = require "kiln.cache"
local config = require "kiln.config"
local core = require "kiln.core"
local futures = require "kiln.futures"
local leases = require "kiln.remote.leases"
local links = require "kiln.remote.link"
local loop = require "kiln.loop"
local native = require "kiln.remote.native"
local plain = require "kiln.plain"
local pool = require "kiln.pool"
local shelves = require "kiln.remote.shelves"

local M = {}

local QUIET, GATHER_MAX = 0.003, 0.05 -- A batch has ended when the host is silent for so long.
local POLL_LEAST, POLL_WAITING, POLL_MOST, POLLED_MAX = 0.03, 0.25, 2, 256
local HOLDERS_MAX, WAIT_MAX = 2, 900 -- After these, a key that nobody has shared is built here.
local UPLOAD_BYTES, FAREWELL_SECONDS = 16 * 2 ^ 20, 4
local JOB_KEY, JOB_PATH, JOB_WATCH = 1, 8, 14
local FROM_REMOTE = 2

---@class kiln.Errand: kiln.Claim
---@field id number
---@field priority number
---@field order number among those of one priority; it differs from node to node
---@field main? string the job; none if it is only to be looked for
---@field first? string
---@field takes_declared boolean
---@field since number
---@field future? kiln.Future once it is with the runner

---@class kiln.Courier
---@field cache kiln.Cache
---@field link kiln.Link
---@field shelf kiln.Shelf
---@field leases kiln.Leases
---@field errands table<number, kiln.Errand> by id
---@field fresh kiln.Errand[]
---@field waiting kiln.Errand[] the remote did not have them
---@field running integer
---@field uploads { key: string, record: string?, hold: kiln.Hold }[]
---@field poll_after number
---@field polled number
local Courier = {}
Courier.__index = Courier

---@param errand kiln.Errand
---@param answer string
function Courier:reply(errand, answer)
  self.errands[errand.id] = nil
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
  table.insert(self.uploads, { key = key, record = record, hold = self.cache.store:hold(key) })
end

local VERBS = {} ---@type table Each is called as a method of the courier.

function VERBS:configure(jobs, memory, idle, _, remote)
  config.assign_all({ jobs = jobs, memory = memory, idle = idle }, "the host")
  if self.link then return end
  self.link = links.new(plain.restore(remote), function(message)
    native.post(core.encode { 0, message })
  end)
  self.shelf, self.leases = shelves.new(self.link, self.cache.store), leases.new(self.link)
end

function VERBS:fetch(id, key, search_path, takes_declared)
  local errand =
    { id = id, key = key, search_path = search_path, takes_declared = takes_declared == 1 }
  errand.seen, errand.holders, errand.since, errand.order = {}, {}, core.now(), math.random()
  self.errands[id], self.fresh[#self.fresh + 1] = errand, errand
end

function VERBS:submit(id, priority, main, first)
  local job = core.decode(main)
  VERBS.fetch(self, id, job[JOB_KEY], job[JOB_PATH], 1 - job[JOB_WATCH])
  local errand = self.errands[id]
  errand.priority, errand.main, errand.first = priority, main, first
end

function VERBS:share(id, key, variant)
  for _, record in ipairs(core.decode(self.cache.store:records(key))) do
    if self.cache.store:describe(record).variant == variant then self:share(key, record) end
  end
  self:reply_with({ id = id }, "", 0)
end

function VERBS:cancel(id)
  local errand = self.errands[id]
  self.errands[id] = nil
  if errand and errand.future then errand.future:cancel() end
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
    VERBS[words[1]](self, unpack(words, 2))
  end
end

--- Answers those errands whose indexes bring a valid entry, and gives the others that are open.
---@param errands kiln.Errand[]
---@return kiln.Errand[]
function Courier:import(errands)
  local store, rest, settings = self.cache.store, {}, self.link.settings
  self.shelf:import(errands)
  for _, errand in ipairs(errands) do
    local takes_declared = errand.takes_declared or self.cache.unwatchable or false
    local record = errand.has_news
      and store:choose(store:records(errand.key), errand.search_path, takes_declared)
    if record then
      self.poll_after = POLL_LEAST
      self:reply_with(errand, record, FROM_REMOTE)
      if errand.is_ours then self:share(errand.key) end
    end
    errand.has_news, rest[#rest + 1] = nil, self.errands[errand.id]
  end
  if #rest < #errands then store:keep_within(settings.max_size, settings.max_entries) end
  return rest
end

function Courier:look_up_fresh()
  local errands, getters = self.fresh, {}
  self.fresh = {}
  for i, errand in ipairs(errands) do
    getters[i] = shelves.getter("index", errand.key)
  end
  self.link:exchange(getters)
  for i, errand in ipairs(errands) do
    errand.index = getters[i].answer
  end
  for _, errand in ipairs(self:import(errands)) do
    if errand.main then
      table.insert(self.waiting, errand)
    else
      self:reply_with(errand, "", 0)
    end
  end
  table.sort(self.waiting, function(a, b)
    return a.priority > b.priority or a.priority == b.priority and a.order < b.order
  end)
  self.polled, self.poll_after = core.now(), POLL_LEAST
end

---@param errand kiln.Errand
function Courier:build(errand)
  errand.future, self.running =
    pool.order(self.cache, errand.priority, errand.main, errand.first), self.running + 1
  local function notify(_, future)
    local answer, failure = future:try()
    -- The runner keeps dying. The host starts anew, or gives up and says so.
    if failure and failure.kind ~= "cancelled" then os.exit(1) end
    self.running = self.running - 1
    self:share(errand.key, answer and answer.record)
    if not answer then return end
    self.cache.unwatchable = self.cache.unwatchable or answer.unwatchable
    self:reply(errand, answer.encoded)
  end
  futures.subscribe(errand.future, { notify = notify })
end

---@param errand kiln.Errand
---@return boolean
local function has_waited_enough(errand)
  local holders = #plain.sorted_keys(errand.holders) - (errand.holder and 1 or 0)
  return holders >= HOLDERS_MAX or core.now() - errand.since > WAIT_MAX
end

--- Leases only as many keys as keep the runner fed, and leaves the rest to other nodes. Returns
--- whether to try again at once.
---@return boolean
function Courier:start_some()
  local room, waiting, claims = 2 * config.values.jobs - self.running, {}, {}
  for _, errand in ipairs(self.waiting) do
    local is_open = self.errands[errand.id] and not errand.future
    if
      is_open
      and (not self.link:is_writable() or next(errand.holders) and has_waited_enough(errand))
    then
      self:build(errand)
    elseif is_open then
      waiting[#waiting + 1], claims[#claims + 1] =
        errand, #claims < room and not errand.holder and errand or nil
    end
  end
  self.waiting = waiting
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
  if not self.waiting[1] then return math.huge end
  local some, most = {}, POLL_MOST
  for _, errand in ipairs(self.waiting) do
    most = errand.holder and POLL_WAITING or most
    some[#some + 1] = #some < POLLED_MAX and errand or nil
  end
  if core.now() >= self.polled + math.min(self.poll_after, most) then
    self.poll_after = self.poll_after * 2
    self.leases:survey(some)
    self:import(some)
    self.polled = core.now()
    return 0
  end
  return self.polled + math.min(self.poll_after, most) - core.now()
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
---@return integer?
function Courier:work()
  if self.fresh[1] then self:look_up_fresh() end
  loop.step()
  if self.uploads[1] then self:upload_some() end
  local is_eager = self:start_some() or self.uploads[1]
  local seconds = is_eager and 0 or self:poll()
  return math.min(seconds, self.leases:renew()), (select(2, loop.step()))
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

--- It stays while the remote is down, since another would wait for that again.
---@param folder string
---@param host string its process
function M.main(folder, host)
  config.assign_all({ cache_dir = folder }, "the host")
  pool.customer = tonumber(host)
  math.randomseed(
    tonumber(core.hex(core.hash(core.encode { core.pid(), core.now() })):sub(1, 12), 16)
  )
  local self =
    { cache = caches.current(), errands = {}, fresh = {}, waiting = {}, uploads = {}, running = 0 }
  local busy = core.now()
  setmetatable(self, Courier)
  while self:listen() do
    local due = self.link and { self:work() } or { math.huge }
    local is_busy = next(self.errands) or self.uploads[1] or self.link and not self.link:is_up()
    if native.wait(self.uploads[1] and 0 or due[1], unpack(due, 2)) or is_busy then
      busy = core.now()
    end
    if core.now() - busy > config.values.idle then break end
  end
  self:wind_down()
end

return M
