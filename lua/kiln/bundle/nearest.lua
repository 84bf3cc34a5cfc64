-- How a request differs from the bundled one that is most like it.
local identities = require "kiln.bundle.identities"
local plain = require "kiln.base.plain"

local DIGITS = identities.LINE_DIGITS
local ABSENT = { shown = "not given" }

--- The first line in which two texts differ, and the share of lines that they have in common.
---@param old string
---@param new string
---@return integer?
---@return number
local function compare_lines(old, new)
  local count, first, same = math.ceil(math.max(#old, #new, 1) / DIGITS), nil, 0
  for line = 1, count do
    local from, to = (line - 1) * DIGITS + 1, line * DIGITS
    if old:sub(from, to) == new:sub(from, to) then
      same = same + 1
    else
      first = first or line
    end
  end
  return first, same / count
end

--- A sentence, and its weight. Texts with nothing in common are of different kernels.
---@param name string
---@param old kiln.RequestPart?
---@param new kiln.RequestPart?
---@param file string? that the text was read from
---@return string
---@return number
local function describe(name, old, new, file)
  if old and new and old.lines and new.lines then
    local line, shared = compare_lines(old.lines, new.lines)
    local place = (line and " from line " .. line or "") .. (file and " in " .. file or "")
    return name .. " differs" .. place, 1 + 3 * (1 - shared)
  end
  local here, there = (new or ABSENT).shown, (old or ABSENT).shown
  if not (here or there) then return name .. " differs", 1 end
  return ("%s is %s here, and %s there"):format(name, here or "given", there or "given"), 1
end

---@param old table<string, kiln.RequestPart>
---@param new table<string, kiln.RequestPart>
---@param asked kiln.Asked
---@return string[]
---@return number distance
local function compare(old, new, asked)
  local names, lines, distance = plain.copy(old), {}, 0
  for name, part in pairs(new) do
    names[name] = part
  end
  for _, name in ipairs(plain.sorted_keys(names)) do
    if (old[name] or {}).digest ~= (new[name] or {}).digest then
      local file = asked.texts[name] and asked.request[name]
      local line, weight = describe(name, old[name], new[name], file)
      lines[#lines + 1], distance = line, distance + weight
    end
  end
  return lines, distance
end

---@param archive kiln.Archive
---@param asked kiln.Asked
---@return string[]
return function(archive, asked)
  local parts, least = identities.parts(asked), math.huge
  local best = { ("it has no %s request"):format(asked.backend.name) }
  for _, record in ipairs(archive:records "requests") do
    local lines, distance = compare(record.parts, parts, asked)
    if record.backend == asked.backend.name and distance < least then
      local heading = "the nearest request in it%s is not the same:"
      table.insert(lines, 1, heading:format(record.name and (", '%s',"):format(record.name) or ""))
      best, least = lines, distance
    end
  end
  return best
end
