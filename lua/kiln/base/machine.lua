-- How much of this machine the process may use.
local core = require "kiln.base.core"
local files = require "kiln.base.files"

local M = {}

--- The least that `limit_of(folder)` gives for this process's cgroup and those above it.
---@param root string where /proc and /sys are
---@param controller string
---@param limit_of fun(folder: string): number?
---@return number
local function least_limit(root, controller, limit_of)
  local least = math.huge
  local memberships = files.read(root .. "/proc/self/cgroup") or ""
  for names, group in memberships:gmatch "%d+:([^:]*):([^\n]*)" do
    if names == "" or ("," .. names .. ","):find("," .. controller .. ",", 1, true) then
      -- Version 1 mounts shared controllers under their names in any order, or under each name.
      local mounts = names == "" and { "" } or { "/" .. names, "/" .. controller }
      while group do
        for _, mount in ipairs(mounts) do
          least = math.min(least, limit_of(root .. "/sys/fs/cgroup" .. mount .. group) or math.huge)
        end
        group = group:match "^(.*)/"
      end
    end
  end
  return least
end

---@param path string
---@return number?
local function number_in(path)
  return tonumber(files.read(path) or "")
end

---@param folder string
---@return number?
local function cpu_quota(folder)
  local quota, period = (files.read(folder .. "/cpu.max") or ""):match "^(%d+) (%d+)"
  quota = tonumber(quota) or number_in(folder .. "/cpu.cfs_quota_us")
  period = tonumber(period) or number_in(folder .. "/cpu.cfs_period_us")
  return quota and period and quota > 0 and math.ceil(quota / period) or nil
end

---@param folder string
---@return number?
local function memory_limit(folder)
  local hard = number_in(folder .. "/memory.max") or number_in(folder .. "/memory.limit_in_bytes")
  return math.min(hard or math.huge, number_in(folder .. "/memory.high") or math.huge)
end

--- Cores, by CPU affinity and cgroup quota.
---@param root? string
---@return integer
function M.cores(root)
  return math.min(core.cores(), least_limit(root or "", "cpu", cpu_quota))
end

--- Bytes of memory, by what is free and the cgroup's limit.
---@param root? string
---@return number
function M.memory(root)
  local free = (files.read((root or "") .. "/proc/meminfo") or ""):match "MemAvailable:%s*(%d+)"
  return math.min(free and free * 1024 or 2 ^ 50, least_limit(root or "", "memory", memory_limit))
end

return M
