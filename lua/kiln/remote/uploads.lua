-- Uploads what kiln-cc has built, without holding up the build. kiln-cc lists the entry in a folder
-- of the cache, as an empty file named KEY-VARIANT, and starts an uploader unless one is running.
-- The uploader has a session of its own and none of the build's descriptors. It holds a lock on the
-- folder, and removes a file only once the remote has answered. So whatever an outage or a killed
-- uploader leaves behind goes with the next upload.
local caches = require "kiln.store"
local core = require "kiln.base.core"
local files = require "kiln.base.files"
local outages = require "kiln.remote.outages"
local plain = require "kiln.base.plain"

local M = {}

local UPLOADER_SCRIPT = core.prefix .. "/share/lua/5.1/kiln/remote/uploader.lua"
local BATCH_BYTES = 16 * 2 ^ 20
local BATCH_ENTRIES = 256
local POLL_SECONDS = 0.02
local LINGER_SECONDS = 0.5 -- An uploader waits this long for more, as a build is likely to have it.
local NAME = ("^(%s)%%-(%s)$"):format(("%x"):rep(32), ("%x"):rep(32))

---@param cache kiln.Cache
---@param settings table
---@return string
local function folder_of(cache, settings)
  return ("%s/v1/uploads-%s"):format(cache.folder, outages.identity(settings))
end

--- Takes the uploader's lock, if it is free. Closing the result releases it.
---@param folder string
---@return file*?
local function try_lock(folder)
  local file = io.open(folder)
  if not file or core.try_lock(file) then return file end
  file:close()
  return nil
end

--- Says whether no uploader is running.
---@param folder string
---@return boolean
local function is_unattended(folder)
  local lock = try_lock(folder)
  if lock then lock:close() end
  return lock ~= nil
end

---@return kiln.Runner?
local function start_uploader()
  return (core.start_runner(core.prefix .. "/bin/kiln", "run", UPLOADER_SCRIPT))
end

--- Lists an entry for upload, and starts an uploader if none is running.
---@param cache kiln.Cache
---@param settings table
---@param key string
---@param variant string
---@param seconds number the longest to wait for the upload
function M.add(cache, settings, key, variant, seconds)
  local folder = folder_of(cache, settings)
  local path = ("%s/%s-%s"):format(folder, core.hex(key), core.hex(variant))
  if not (core.make_parents(path) and core.make_private_file(path)) then return end
  if outages.is_paused(cache, settings) then return end
  local uploader = is_unattended(folder) and start_uploader()
  if uploader then uploader:detach() end
  local deadline = core.now() + seconds
  while core.now() < deadline and files.kind(path) do
    core.sleep(POLL_SECONDS)
  end
end

--- Finds a listed entry, unless it has been evicted.
---@param store kiln.Store
---@param name string
---@return string? record
---@return kiln.Pin? pin
local function find_entry(store, name)
  local key, variant = name:match(NAME)
  if not key then return nil end
  local pin = store:pin(plain.from_hex(key))
  local record = caches.find_variant(store, plain.from_hex(key), plain.from_hex(variant))
  if record then return record, pin end
  pin:release()
  return nil
end

--- Uploads the first few of the listed entries.
---@param client kiln.RemoteClient
---@param folder string
---@param names string[]
local function upload_batch(client, folder, names)
  local records, pins = {}, {}
  local count, bytes = 0, 0
  while count < math.min(#names, BATCH_ENTRIES) and bytes < BATCH_BYTES do
    count = count + 1
    local record, pin = find_entry(client.store, names[count])
    if record then
      table.insert(records, record)
      table.insert(pins, pin)
      bytes = bytes + client.store:describe(record).bytes
    end
  end
  client:export(records)
  for _, pin in ipairs(pins) do
    pin:release()
  end
  if not client.connection:is_up() then return end
  for i = 1, count do
    assert(core.remove(folder .. "/" .. names[i]))
  end
end

--- Uploads until the list has stayed empty for a moment, or the remote is down.
---@param client kiln.RemoteClient
---@param folder string
local function upload_all(client, folder)
  local last_busy = core.now()
  while client.connection:is_up() and core.now() - last_busy < LINGER_SECONDS do
    local names = files.list(folder)
    if names[1] then
      upload_batch(client, folder, names)
      last_busy = core.now()
    else
      core.sleep(POLL_SECONDS)
    end
  end
end

--- Runs the uploader. The list is read again after the lock is released, because an entry may have
--- been added by a process that saw the lock still held.
---@param cache kiln.Cache
---@param settings table
function M.serve(cache, settings)
  local connection = require("kiln.remote.connection").new(settings, function(message)
    outages.count(cache, message)
  end)
  local client = require("kiln.remote.client").new(connection, cache.store)
  local folder = folder_of(cache, settings)
  while connection:is_up() and files.list(folder)[1] do
    local lock = try_lock(folder)
    if not lock then return end
    upload_all(client, folder)
    lock:close()
  end
  if not connection:is_up() then outages.pause(cache, settings) end
end

--- Tries a paused remote again, and waits for the listed entries to be uploaded.
---@param cache kiln.Cache
---@param settings table
---@return integer left how many could not be
function M.flush(cache, settings)
  local folder = folder_of(cache, settings)
  outages.resume(cache, settings)
  local uploader ---@type kiln.Runner?
  local has_exited = false
  while files.list(folder)[1] do
    if not is_unattended(folder) then
      has_exited = false
    elseif has_exited then
      break
    elseif uploader then
      has_exited = select(2, uploader:receive(0))
    else
      uploader = start_uploader()
      has_exited = not uploader
    end
    core.sleep(POLL_SECONDS)
  end
  if uploader then uploader:detach() end
  return #files.list(folder)
end

return M
