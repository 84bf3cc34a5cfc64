-- A remote cache in a folder that machines share, as over NFS: file:///FOLDER
--
--   FOLDER/shared/KIND/XX/NAME   a value; XX is the first two digits of NAME
--   FOLDER/shared/swept          an empty file, whose time is that of the last sweep
--
-- There is no server, so the writers keep the folder within max_size: a sweep removes the least
-- recently used files. A system call on a hung mount has no timeout, so every call is made under a
-- deadline that ends the whole remote helper.
local addresses = require "kiln.remote.addresses"
local core = require "kiln.base.core"
local files = require "kiln.base.files"
local native = require "kiln.remote.native"

local M = { can_add = true }
M.__index = M

local KINDS = { "ac", "cas" }
local SWEEP_SECONDS = 3600 -- between sweeps; a file's time of last use is no more exact than this
local SWEEP_STEP_SECONDS = 30 -- for one system call of a sweep
local SWEEP_TARGET = 0.9 -- A sweep leaves the folder at this fraction of max_size.
local SWEEP_GROWTH = 0.1 -- A writer sweeps early once it has added this fraction of max_size.
local OVERHEAD_BYTES = 2048 -- On average, a file wastes half a block.
local VALUE_NAME = "^" .. ("[0-9a-f]"):rep(64) .. "$"
local DRAFT_NAME = "^draft%-" .. ("%x"):rep(32) .. "$" -- A writer that died may have left one.

---@param address kiln.Address
---@param settings table
---@return kiln.RemoteStore
function M.open(address, settings)
  local folder = addresses.decode(address.path)
  local is_local = address.authority == "" or address.authority == "localhost"
  if not (folder and is_local) then
    error("it must name a folder from the root, as file:///shared/kiln does", 0)
  end
  native.give_up_after(math.min(settings.remote_timeout, SWEEP_SECONDS))
  if not settings.remote_read_only then native.make_private_folder(folder) end
  local real, reason = core.real_path(folder)
  if not real then error(reason, 0) end
  local root = real .. "/shared"
  if not (settings.remote_secret or native.is_trusted(root)) then
    error("strangers can write to it, and so run code: chmod o-w, or set remote_secret", 0)
  end
  local marker_size = native.stat_file(root .. "/swept")
  if marker_size and marker_size > 0 then
    error("what is in its folder shared is not a cache", 0)
  end
  return setmetatable({
    root = root,
    max_size = settings.max_size,
    is_read_only = settings.remote_read_only,
    written = 0, -- bytes, since this node's last sweep
  }, M)
end

--- Reads a value, and marks it as used.
---@param path string
---@param limit integer
---@return string?
function M:read(path, limit)
  local size, used = native.stat_file(path)
  if not size then return nil end
  if not self.is_read_only and core.time() - used > SWEEP_SECONDS then native.touch(path) end
  return files.read(path, math.min(size, limit) + 1)
end

--- Says whether kiln wrote a file. The folder may have been named by mistake, and hold other files.
---@param name string
---@param prefix string the name of its folder
---@return boolean
local function is_ours(name, prefix)
  if name:find(VALUE_NAME) then return name:sub(1, #prefix) == prefix end
  return name:find(DRAFT_NAME) ~= nil
end

--- Lists the files that kiln has written.
---@return { path: string, size: number, used: number }[]
function M:list_files()
  local list = {}
  for _, kind in ipairs(KINDS) do
    for byte = 0, 255 do
      native.give_up_after(SWEEP_STEP_SECONDS)
      local prefix = ("%02x"):format(byte)
      local folder = ("%s/%s/%s"):format(self.root, kind, prefix)
      for _, name in ipairs(files.list(folder)) do
        native.give_up_after(SWEEP_STEP_SECONDS)
        local path = folder .. "/" .. name
        local size, used = native.stat_file(path)
        if size and is_ours(name, prefix) then
          table.insert(list, { path = path, size = size + OVERHEAD_BYTES, used = used })
        end
      end
    end
  end
  return list
end

--- Keeps the most recently used files that fit. A file that is removed does not count towards the
--- total, so that one huge file does not take all the older ones with it.
function M:sweep()
  local list = self:list_files()
  table.sort(list, function(a, b)
    return a.used > b.used
  end)
  local total = 0
  for _, file in ipairs(list) do
    if total + file.size > self.max_size * SWEEP_TARGET then
      native.give_up_after(SWEEP_STEP_SECONDS)
      os.remove(file.path)
    else
      total = total + file.size
    end
  end
end

function M:sweep_if_due()
  local marker = self.root .. "/swept"
  local _, swept_at = native.stat_file(marker)
  local is_recent = swept_at and core.time() - swept_at < SWEEP_SECONDS
  if is_recent and self.written < self.max_size * SWEEP_GROWTH then return end
  native.write_atomically(marker, "", false)
  self:sweep()
  self.written = 0
end

---@param path string
---@param operation kiln.Operation a put or an add
function M:write(path, operation)
  local _, reason = native.write_atomically(path, operation.value, operation.verb == "add")
  operation.refusal = reason
  local is_lease = operation.seconds ~= nil
  if not is_lease then self.written = self.written + #operation.value + OVERHEAD_BYTES end
end

---@param operations kiln.Operation[]
---@param patience kiln.Patience
function M:exchange(operations, patience)
  local written_before = self.written
  for _, operation in ipairs(operations) do
    local name = operation.name
    local path = ("%s/%s/%s/%s"):format(self.root, operation.kind, name:sub(1, 2), name)
    native.give_up_after(patience.answer + patience.transfer)
    if operation.verb == "get" then
      operation.answer = self:read(path, operation.limit)
    elseif operation.verb == "delete" then
      os.remove(path)
    else
      self:write(path, operation)
    end
  end
  if self.written > written_before then self:sweep_if_due() end
end

return M
