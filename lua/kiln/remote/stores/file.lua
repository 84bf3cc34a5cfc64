-- file:///FOLDER: a folder that machines share. It is kept within max_size. No call on a file has a
-- timeout, so each is made under a deadline for the whole courier.
local addresses = require "kiln.remote.addresses"
local core = require "kiln.base.core"
local files = require "kiln.base.files"
local native = require "kiln.remote.native"

local M = { can_add = true }
M.__index = M

local KINDS = { "ac", "cas" }
local SWEEP_SECONDS, BLOCK = 3600, 4096
local STEP_SECONDS = 30 -- for one step of a sweep
local DIGEST, DRAFT = "^" .. ("[0-9a-f]"):rep(64) .. "$", "^draft%-" .. ("%x"):rep(32) .. "$"

---@param address kiln.Address
---@param settings table
---@return kiln.RemoteStore
function M.open(address, settings)
  local folder = addresses.decode(address.path)
  if not folder or address.authority ~= "" and address.authority ~= "localhost" then
    error("it must name a folder from the root, as file:///shared/kiln does", 0)
  end
  native.give_up_after(math.min(settings.remote_timeout, SWEEP_SECONDS))
  if not settings.remote_read_only then native.make_private_folder(folder) end
  local real, reason = core.real_path(folder)
  local root = (real or error(reason, 0)) .. "/shared"
  if not (settings.remote_secret or native.is_trusted(root)) then
    error("strangers can write to it, and so run code: chmod o-w, or set remote_secret", 0)
  end
  if (native.measure(root .. "/swept") or 0) > 0 then
    error("what is in its folder shared is not a cache", 0)
  end
  return setmetatable({
    root = root,
    max_size = settings.max_size,
    is_read_only = settings.remote_read_only,
    written = 0,
  }, M)
end

---@param path string
---@param limit integer
---@return string?
function M:read(path, limit)
  local size, used = native.measure(path)
  if size and not self.is_read_only and core.time() - used > SWEEP_SECONDS then
    native.touch(path)
  end
  return size and files.read(path, math.min(size, limit) + 1)
end

--- The files that kiln has written. The folder may have been named by mistake, and hold others.
---@return { path: string, size: number, used: number }[]
function M:inventory()
  local list = {}
  for _, kind in ipairs(KINDS) do
    for prefix = 0, 255 do
      native.give_up_after(STEP_SECONDS)
      local folder = ("%s/%s/%02x"):format(self.root, kind, prefix)
      for _, name in ipairs(files.list(folder)) do
        native.give_up_after(STEP_SECONDS)
        local size, used = native.measure(folder .. "/" .. name)
        local is_ours = name:find(DIGEST) and name:sub(1, 2) == folder:sub(-2) or name:find(DRAFT)
        if size and is_ours then
          list[#list + 1] = { path = folder .. "/" .. name, size = size + BLOCK / 2, used = used }
        end
      end
    end
  end
  return list
end

--- By whichever writer finds that it has been an hour, or has itself added a tenth of the bound.
--- What is removed does not count, lest one file that is too large take all older ones with it.
function M:sweep_if_due()
  local mark = self.root .. "/swept"
  local _, swept = native.measure(mark)
  if swept and core.time() - swept < SWEEP_SECONDS and self.written < self.max_size / 10 then
    return
  end
  native.place(mark, "", false)
  local list, total = self:inventory(), 0
  table.sort(list, function(a, b)
    return a.used > b.used
  end)
  for _, file in ipairs(list) do
    if total + file.size > self.max_size * 0.9 then
      native.give_up_after(STEP_SECONDS)
      os.remove(file.path)
    else
      total = total + file.size
    end
  end
  self.written = 0
end

---@param operations kiln.Operation[]
---@param patience kiln.Patience
function M:exchange(operations, patience)
  local written = self.written
  for _, operation in ipairs(operations) do
    local name, verb = operation.name, operation.verb
    local path = ("%s/%s/%s/%s"):format(self.root, operation.kind, name:sub(1, 2), name)
    native.give_up_after(patience.answer + patience.transfer)
    if verb == "get" then
      operation.answer = self:read(path, operation.limit)
    elseif verb == "delete" then
      os.remove(path)
    else
      operation.refusal = select(2, native.place(path, operation.value, verb == "add"))
      self.written = self.written + (operation.seconds and 0 or #operation.value + BLOCK / 2)
    end
  end
  if self.written > written then self:sweep_if_due() end
end

return M
