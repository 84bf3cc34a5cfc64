-- The memory that candidates run on in a trial: on the host or a device, and never the caller's.
local compare = require "kiln.tune.compare"
local dtypes = require "kiln.kernel.dtypes"
local ffi = require "ffi"
local images = require "kiln.tune.buffers"
local problems = require "kiln.tune.problems"
local tensors = require "kiln.kernel.tensors"

local M = {}

---@class kiln.Room
---@field block { bytes: integer, type: string, name: string }
---@field initial kiln.BlockImage
---@field image kiln.BlockImage what candidates use, or on a device, its copy
---@field buffer? kiln.Buffer
---@field lead integer the bytes of the first guard that the buffer lacks
---@field is_output boolean whether all its tensors are only written
---@field is_scratch boolean
---@field is_changed? boolean by the reference
---@field check? fun(image: kiln.BlockImage): string?

---@class kiln.Workspace
---@field rooms kiln.Room[]
---@field folder string
---@field arguments table<string, any>
local Workspace = {}
Workspace.__index = Workspace

---@param problem kiln.Problem
---@param index integer
---@param flag string
---@return boolean
local function all_are(problem, index, flag)
  for _, argument in ipairs(problem.arguments) do
    if argument.block == index and not argument[flag] then return false end
  end
  return true
end

---@param room kiln.Room
---@param device kiln.Device
local function put_on(room, device)
  local is_opaque = tensors.new(device:buffer("char", 1)).places.opencl -- It can have no offset.
  room.lead = is_opaque and images.GUARD or 0
  room.buffer = device:buffer("char", room.image.size - room.lead)
end

---@param problem kiln.Problem
---@param folder string
---@param device? kiln.Device
---@return kiln.Workspace
function M.open(problem, folder, device)
  local rooms = {}
  for index, block in ipairs(problem.blocks) do
    rooms[index] = {
      block = block,
      initial = images.open(block, folder .. "/initial-" .. index),
      image = images.new(block),
      lead = 0,
      is_output = all_are(problem, index, "output"),
      is_scratch = all_are(problem, index, "scratch"),
    }
    if device then put_on(rooms[index], device) end
  end
  local arguments = problems.arguments(problem, function(index, at, type)
    local room = rooms[index]
    local layout = { shape = room.block.bytes - at, offset = images.GUARD - room.lead + at }
    local bytes = tensors.new(room.buffer or room.image.memory, layout)
    return tensors.new(
      bytes,
      { type = type, shape = math.floor(layout.shape / dtypes.get(type).size) }
    )
  end)
  return setmetatable({ rooms = rooms, folder = folder, arguments = arguments }, Workspace)
end

---@param room kiln.Room
local function refill(room)
  if room.buffer then
    room.buffer:write(room.initial.start + room.lead)
  else
    ffi.copy(room.image.start, room.initial.start, room.image.size)
  end
end

---@param room kiln.Room
---@return kiln.BlockImage
local function fetch(room)
  if room.buffer then room.buffer:read(room.image.start + room.lead) end
  return room.image
end

--- Makes all of it as it was at first.
function Workspace:reset()
  for _, room in ipairs(self.rooms) do
    refill(room)
  end
end

---@param room kiln.Room
---@return boolean
local function is_used_up(room)
  return room.is_changed ~= false and not (room.is_output or room.is_scratch)
end

--- Whether a run may change what the next one reads.
---@return boolean
function Workspace:is_used_up()
  for _, room in ipairs(self.rooms) do
    if is_used_up(room) then return true end
  end
  return false
end

--- Makes that as it was at first.
function Workspace:replenish()
  for _, room in ipairs(self.rooms) do
    if is_used_up(room) then refill(room) end
  end
end

---@param room kiln.Room
---@return string?
local function find_overrun(room)
  local is_intact = images.guards_agree(fetch(room), room.initial)
  return not is_intact and ("it writes outside '%s'"):format(room.block.name) or nil
end

--- Keeps what the reference has left. Gives which blocks it changed; or nil, and what is amiss.
---@return boolean[]?
---@return string?
function Workspace:save_as_expected()
  local changed = {}
  for index, room in ipairs(self.rooms) do
    local overrun = find_overrun(room)
    if overrun then return nil, overrun end
    if room.is_output and compare.is_blank(room.block, room.image) then
      local format = "it leaves the output '%s' all NaN; if it adds to that, give it `fill = 0`"
      return nil, format:format(room.block.name)
    end
    changed[index] = not (room.is_scratch or images.agree(room.image, room.initial))
    if changed[index] then images.save(room.image, self.folder .. "/expected-" .. index) end
  end
  return changed
end

---@param changed boolean[]
---@param tolerance table
function Workspace:expect(changed, tolerance)
  for index, room in ipairs(self.rooms) do
    room.is_changed = changed[index]
    if room.is_changed then
      local expected = images.open(room.block, self.folder .. "/expected-" .. index)
      room.check = compare.checker(room.block, room.initial, expected, tolerance)
    end
  end
end

--- How it differs from what the reference left, if it does.
---@return string?
function Workspace:find_fault()
  for _, room in ipairs(self.rooms) do
    local fault = find_overrun(room) or room.check and room.check(room.image)
    local must_stay = room.is_changed == false and not room.is_scratch
    if must_stay and not (fault or images.agree(room.image, room.initial)) then
      fault = ("it changes '%s', and the reference does not"):format(room.block.name)
    end
    if fault then return fault end
  end
  return nil
end

return M
