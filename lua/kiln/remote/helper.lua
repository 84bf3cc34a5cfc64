-- The remote helper is a process that stands between a host and its runner. It looks for each job
-- in the remote cache, has the runner build what is not there, and uploads the results. Being a
-- separate process, it keeps network libraries out of the host, and it renews leases and uploads
-- results even while the host is busy. init.lua lists the requests that it takes.
--
-- A request passes through these stages:
--
--   fresh     It is looked up in the remote, in one exchange with the rest of its batch.
--   waiting   It was not there, and it waits in a lease queue. If another node holds its lease,
--             the remote is polled for that node's result.
--   running   This node has the lease, or has given up waiting, and the runner is building it.
--   uploading The host has its reply. The entry is uploaded, and then the lease is released.
local caches = require "kiln.store"
local clients = require "kiln.remote.client"
local config = require "kiln.base.config"
local connections = require "kiln.remote.connection"
local core = require "kiln.base.core"
local futures = require "kiln.async.futures"
local lease_queues = require "kiln.remote.lease_queue"
local leases = require "kiln.remote.leases"
local loop = require "kiln.async.loop"
local named_fields = require "kiln.base.named_fields"
local native = require "kiln.remote.native"
local plain = require "kiln.base.plain"
local runner = require "kiln.engine.runner"

local M = {}

local HOST_DESCRIPTOR = 0
local QUIET_SECONDS = 0.003 -- A batch has ended when the host has been silent for this long.
local GATHER_SECONDS_MAX = 0.05
local GATHER_STRETCH_MAX = 20 -- Both may be this many times longer, if the remote is far away.
local POLL_SECONDS_MIN = 0.03 -- The interval between polls doubles from this, until a result comes.
local POLL_SECONDS_MAX = 2
local POLL_SECONDS_LEASED = 0.25 -- This is the most while another node holds a lease that we want.
local POLLED_MAX = 256 -- requests of each queue
local WAIT_SECONDS_MAX = 900 -- After this long, a key that no node has shared is built here.
local UPLOAD_BYTES = 16 * 2 ^ 20
local EXIT_SECONDS = 4 -- The host waits a little longer than this for the helper to exit.
-- Requests that arrive closer together than this are taken in random order, so that nodes with the
-- same batch mostly ask for different leases.
local SHUFFLE_SECONDS = 10

--- A "submit" or "fetch" request. The fields from `future` on are only for a "submit".
---@class kiln.RemoteRequest: kiln.LeasedLookup, kiln.Query
---@field id number
---@field is_closed? boolean whether it has had its reply, or has been cancelled
---@field future? kiln.Future of the runner's reply, once it is running
---@field job? string the job's message
---@field first? string the message of the job's prerequisite
---@field may_group? boolean whether the runner may build it in a group
---@field priority number
---@field order number its place among requests of equal priority, which differs between nodes
---@field queue kiln.LeaseQueue
---@field wait_limit number how many seconds it may wait for other nodes

---@class kiln.Upload
---@field key string whose lease is released afterwards
---@field record? string the entry to upload, if there is one
---@field bytes number the entry's size
---@field pin kiln.Pin

---@class kiln.RemoteHelper
---@field cache kiln.Cache
---@field connection kiln.Connection
---@field client kiln.RemoteClient
---@field leases kiln.Leases
---@field requests table<number, kiln.RemoteRequest> the open ones, by id
---@field fresh kiln.RemoteRequest[]
---@field gather_stretch number by which the wait for the rest of a batch is multiplied
---@field local_queue kiln.LeaseQueue
---@field remote_queue kiln.LeaseQueue for jobs whose steps hand their work to other machines
---@field uploads kiln.Upload[]
---@field poll_interval number
---@field polled_at number
---@field last_busy number
local Helper = {}
Helper.__index = Helper

---@param id number
---@param reply table the fields of a kiln.Reply, to which this function adds
local function send_reply(id, reply)
  reply.kind = "reply"
  reply.id = id
  native.post(named_fields.encode(reply))
end

---@param text string
local function send_warning(text)
  native.post(named_fields.encode { kind = "warning", text = text })
end

---@param request kiln.RemoteRequest
function Helper:close(request)
  self.requests[request.id] = nil
  request.is_closed = true
end

---@param request kiln.RemoteRequest
---@param reply table the fields of a kiln.Reply
function Helper:reply(request, reply)
  self:close(request)
  send_reply(request.id, reply)
end

--- Queues an entry for upload. The key's lease is released after that, even if there is no entry.
--- Very large entries go last, since the program may exit before all are done.
---@param key string
---@param record? string
function Helper:queue_upload(key, record)
  local store = self.cache.store
  local bytes = record and store:describe(record).bytes or 0
  local place = #self.uploads + 1
  while place > 1 and self.uploads[place - 1].bytes > math.max(bytes, UPLOAD_BYTES) do
    place = place - 1
  end
  table.insert(
    self.uploads,
    place,
    { key = key, record = record, bytes = bytes, pin = store:pin(key) }
  )
end

---@param id number
---@param key string
---@param search_path string
---@param takes_declared boolean
---@return kiln.RemoteRequest
function Helper:open_request(id, key, search_path, takes_declared)
  local request = {
    id = id,
    key = key,
    search_path = search_path,
    takes_declared = takes_declared,
    seen = {},
    holders = {},
  }
  self.requests[id] = request
  table.insert(self.fresh, request)
  return request
end

---@param request kiln.RemoteRequest
function Helper:cancel(request)
  self:close(request)
  if request.future then request.future:cancel() end
end

--- The handler of each kind of message from the host.
local HANDLERS = {}

---@param self kiln.RemoteHelper
---@param message table
function HANDLERS.configure(self, message)
  local settings = { jobs = message.jobs, memory = message.memory, idle = message.idle }
  config.assign_all(settings, "the host")
  self.local_queue.width = message.jobs
  if self.connection then return end
  self.connection = connections.new(plain.restore(message.remote), send_warning)
  self.client = clients.new(self.connection, self.cache.store)
  self.leases = leases.new(self.connection)
end

---@param self kiln.RemoteHelper
---@param message table
function HANDLERS.fetch(self, message)
  local request =
    self:open_request(message.id, message.key, message.search_path, message.takes_declared)
  request.checkout = message.checkout
end

---@param self kiln.RemoteHelper
---@param message table
function HANDLERS.submit(self, message)
  local job = named_fields.decode(message.job)
  local request = self:open_request(message.id, job.key, job.search_path, not job.watch)
  request.job = message.job
  request.first = message.first
  request.may_group = job.group ~= nil
  request.priority = message.priority
  request.order = core.now() + math.random() * SHUFFLE_SECONDS
  request.wait_limit = math.min(job.timeout, WAIT_SECONDS_MAX)
  if job.remote_jobs > 0 then
    request.queue = self.remote_queue
    request.queue.width = job.remote_jobs
  else
    request.queue = self.local_queue
  end
end

---@param self kiln.RemoteHelper
---@param message table
function HANDLERS.share(self, message)
  local record = caches.find_variant(self.cache.store, message.key, message.variant)
  if record then self:queue_upload(message.key, record) end
  send_reply(message.id, { record = "" })
end

---@param self kiln.RemoteHelper
---@param message table
function HANDLERS.cancel(self, message)
  local request = self.requests[message.id]
  if request then self:cancel(request) end
end

--- Handles the host's messages. Once a fresh request has come, it waits briefly for more, so that a
--- whole batch is looked up in one exchange.
---@return boolean is_host_alive
function Helper:receive()
  local start = core.now()
  local stretch = self.gather_stretch
  self.gather_stretch = 1
  while true do
    local is_gathering = self.fresh[1] and core.now() - start < stretch * GATHER_SECONDS_MAX
    local encoded, is_lost = native.receive(is_gathering and stretch * QUIET_SECONDS or 0)
    if not encoded then return not is_lost end
    local message = named_fields.decode(encoded)
    self.last_busy = core.now()
    HANDLERS[message.kind](self, message)
  end
end

--- Imports the entries that the requests' indexes list, and replies where that gives a cache hit.
---@param requests kiln.RemoteRequest[]
---@return kiln.RemoteRequest[] open those that are still open
function Helper:import(requests)
  local store = self.cache.store
  local imported = self.client:import(requests)
  local hits = imported[1] and store:lookup(imported) or {}
  for i, request in ipairs(imported) do
    if hits[i] then
      self.poll_interval = POLL_SECONDS_MIN
      self:reply(request, { record = hits[i], outcome = "remote", finished = core.now() })
      if request.has_lease then self:queue_upload(request.key) end
    end
  end

  local open = {}
  for _, request in ipairs(requests) do
    if not request.is_closed then table.insert(open, request) end
  end
  if #open < #requests then
    local settings = self.connection.settings
    store:keep_within(settings.max_size, settings.max_entries)
  end
  return open
end

--- Uploads a few megabytes, so that leases are renewed and the host is heard between such calls.
function Helper:upload_some()
  local records, keys, pins = {}, {}, {}
  local bytes = 0
  while self.uploads[1] and (not keys[1] or bytes + self.uploads[1].bytes <= UPLOAD_BYTES) do
    local upload = table.remove(self.uploads, 1)
    table.insert(keys, upload.key)
    table.insert(pins, upload.pin)
    if upload.record then table.insert(records, upload.record) end
    bytes = bytes + upload.bytes
  end
  if self.connection:is_writable() then self.client:export(records) end
  self.leases:release(keys)
  for _, pin in ipairs(pins) do
    pin:release()
  end
end

--- Finishes the uploads of any keys that are about to be fetched. Otherwise the remote's older blob
--- would replace the newer one here.
---@param requests kiln.RemoteRequest[]
function Helper:upload_before_fetching(requests)
  local is_fetched = {}
  for _, request in ipairs(requests) do
    is_fetched[request.key] = not request.job
  end
  for i = #self.uploads, 1, -1 do
    while self.uploads[i] and is_fetched[self.uploads[i].key] do
      self:upload_some()
    end
  end
end

--- Looks up the fresh requests in the remote, and queues the jobs that are not there.
---
--- A host may take many round trips' time to plan a batch, and each part that is looked up alone
--- costs more of them. So if all these requests hit while the host is still sending, the rest is
--- gathered until the host pauses for a round trip. After a miss it is not, so builds start early.
function Helper:look_up_fresh()
  local requests = self.fresh
  self.fresh = {}
  self:upload_before_fetching(requests)
  self.client:get_indexes(requests)
  local is_host_sending = native.poll({ { descriptor = HOST_DESCRIPTOR } }, 0)[1]
  local misses = self:import(requests)
  if is_host_sending and not misses[1] then
    local stretch = (self.connection.latency or 0) / QUIET_SECONDS
    self.gather_stretch = math.max(1, math.min(stretch, GATHER_STRETCH_MAX))
  end
  for _, request in ipairs(misses) do
    if request.job then
      table.insert(request.queue.waiting, request)
    else
      self:reply(request, { record = "" })
    end
  end
  self.local_queue:sort()
  self.remote_queue:sort()
  self.polled_at = core.now()
  self.poll_interval = POLL_SECONDS_MIN
end

--- Passes a job to the runner. Its reply goes on to the host, and its entry is uploaded.
---@param request kiln.RemoteRequest
function Helper:build(request)
  local job = request.job --[[@as string]]
  local build = runner.of(self.cache):submit(request.priority, job, request.first)
  function build.on_note(note)
    note.id = request.id
    native.post(named_fields.encode(note))
  end
  request.future = build
  request.queue.running[request] = true
  local function notify(_, future)
    local reply, failure = future:try()
    -- The runner keeps dying. The host will start another helper, or give up and say why.
    if failure and failure.kind ~= "cancelled" then os.exit(1) end
    request.queue.running[request] = nil
    self:queue_upload(request.key, reply and reply.record)
    if reply then self:reply(request, reply) end
  end
  futures.subscribe(request.future, { notify = notify })
end

--- Takes the leases for a queue's next jobs, and builds those that it gets.
---@param queue kiln.LeaseQueue
---@return boolean should_repeat whether it tried for leases, so that the queue may have more to do
function Helper:start_some(queue)
  local to_build, to_lease = queue:choose(self.connection:is_writable())
  for _, request in ipairs(to_build) do
    self:build(request)
  end
  if not to_lease[1] then return false end
  self.leases:acquire(to_lease)
  for _, request in ipairs(self:import(to_lease)) do
    if not request.holder then self:build(request) end
  end
  return true
end

--- Polls the remote for results that other nodes may have built, if a poll is due.
---@return number seconds until the next poll
function Helper:poll()
  local requests = {}
  self.local_queue:list_most_urgent(POLLED_MAX, requests)
  self.remote_queue:list_most_urgent(POLLED_MAX, requests)
  if not requests[1] then return math.huge end

  local interval = math.min(self.poll_interval, POLL_SECONDS_MAX)
  for _, request in ipairs(requests) do
    if request.holder then interval = math.min(interval, POLL_SECONDS_LEASED) end
  end
  local seconds = self.polled_at + interval - core.now()
  if seconds > 0 then return seconds end

  self.poll_interval = self.poll_interval * 2
  self.leases:refresh(requests)
  self:import(requests)
  self.polled_at = core.now()
  return 0
end

--- Does whatever is due.
---@return number seconds until more is due
---@return integer[] descriptors of the runner, which make more due when they are readable
function Helper:work()
  if not self.connection then return math.huge, {} end
  if self.fresh[1] then self:look_up_fresh() end
  loop.step()
  if self.uploads[1] then self:upload_some() end
  local should_repeat = self:start_some(self.local_queue)
  if not should_repeat then should_repeat = self:start_some(self.remote_queue) end
  local seconds = 0
  if not should_repeat and not self.uploads[1] then seconds = self:poll() end
  seconds = math.min(seconds, self.leases:renew())
  local descriptors = { select(2, loop.step()) }
  if self.uploads[1] then seconds = 0 end
  return seconds, descriptors
end

--- The helper stays while the remote is down, because a new helper would wait for it all over
--- again.
---@return boolean
function Helper:is_needed()
  if next(self.requests) or self.uploads[1] then return true end
  return self.connection ~= nil and not self.connection:is_up()
end

--- Serves the host until it has gone, or has left the helper idle.
function Helper:serve()
  while self:receive() do
    local seconds, descriptors = self:work()
    local has_unsent = native.wait(seconds, unpack(descriptors))
    if has_unsent or self:is_needed() then self.last_busy = core.now() end
    if core.now() - self.last_busy > config.values.idle then return end
  end
end

--- Cancels the open requests, and uploads as much as it can in a few seconds.
function Helper:shut_down()
  native.end_within(EXIT_SECONDS)
  loop.step()
  for _, request in pairs(self.requests) do
    self:cancel(request)
  end
  while self.uploads[1] do
    self:upload_some()
  end
end

--- Runs the helper process.
---@param folder string the host's cache folder
---@param host_pid string
function M.main(folder, host_pid)
  config.assign_all({ cache_dir = folder }, "the host")
  runner.client_pid = tonumber(host_pid)
  local noise = core.hex(core.digest(core.pid(), core.now()))
  math.randomseed(tonumber(noise:sub(1, 12), 16))
  local helper = setmetatable({
    cache = caches.current(),
    requests = {},
    fresh = {},
    gather_stretch = 1,
    local_queue = lease_queues.new(),
    remote_queue = lease_queues.new(),
    uploads = {},
    last_busy = core.now(),
  }, Helper)
  helper:serve()
  helper:shut_down()
end

return M
