-- Finds how many cores and how much memory this process may use, for the defaults of the settings
-- `jobs` and `memory`. In a container that is less than the machine has, so the limits of the
-- process's cgroup count too, in both versions of the cgroup file system.
local core = require "kiln.base.core"
local files = require "kiln.base.files"

local M = {}

local UNKNOWN_MEMORY = 2 ^ 50

--- Returns the tightest limit among this process's cgroup and the cgroups above it.
---@param root string the folder that holds /proc and /sys
---@param controller string such as "cpu"
---@param limit_of fun(folder: string): number? reads the limit of one cgroup
---@return number
local function least_limit(root, controller, limit_of)
  local least = math.huge
  local memberships = files.read(root .. "/proc/self/cgroup") or ""
  for names, group in memberships:gmatch "%d+:([^:]*):([^\n]*)" do
    if names == "" or ("," .. names .. ","):find("," .. controller .. ",", 1, true) then
      -- Version 2 lists no names, and has one mount. Version 1 mounts controllers that share a
      -- hierarchy under their joined names, or under each name.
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
---@return number? cores
local function cpu_quota(folder)
  local quota, period = (files.read(folder .. "/cpu.max") or ""):match "^(%d+) (%d+)"
  quota = tonumber(quota) or number_in(folder .. "/cpu.cfs_quota_us")
  period = tonumber(period) or number_in(folder .. "/cpu.cfs_period_us")
  if not (quota and period) or quota <= 0 then return nil end
  return math.ceil(quota / period)
end

---@param folder string
---@return number? bytes
local function memory_limit(folder)
  local hard = number_in(folder .. "/memory.max") or number_in(folder .. "/memory.limit_in_bytes")
  return math.min(hard or math.huge, number_in(folder .. "/memory.high") or math.huge)
end

--- Returns the number of cores that the CPU affinity and the cgroup's quota allow.
---@param root? string for tests: a folder with a mock /proc and /sys
---@return integer
function M.cores(root)
  return math.min(core.cores(), least_limit(root or "", "cpu", cpu_quota))
end

--- Returns the bytes of memory that are available, within the cgroup's limit.
---@param root? string for tests: a folder with a mock /proc and /sys
---@return number
function M.memory(root)
  root = root or ""
  local kilobytes = (files.read(root .. "/proc/meminfo") or ""):match "MemAvailable:%s*(%d+)"
  local available = kilobytes and kilobytes * 1024 or UNKNOWN_MEMORY
  return math.min(available, least_limit(root, "memory", memory_limit))
end

return M
