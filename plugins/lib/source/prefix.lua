-- The `#include <...>` lines that a source begins with, and which of them to precompile.
local kiln = require "kiln"

local M = {}

local INCLUDES_MAX = 64
-- How many other sources must have begun the same way: for a first header, and for a longer one.
local SHARERS, SHARERS_TO_EXTEND = 1, 4

---@class kiln.Include
---@field header string
---@field from integer where the directive starts in the source
---@field to integer

--- The position after any white space and comments. A line that a backslash or a trigraph may join
--- to the next is not passed.
---@param source string
---@param at integer
---@return integer
local function skip_blanks(source, at)
  while true do
    at = source:match("^%s*()", at)
    local _, stop = source:find("^//[^\r\n]*", at)
    if source:find("^/%*", at) then
      _, stop = source:find("*/", at + 2, true)
    end
    local comment = stop and source:sub(at, stop) .. "\n"
    if not comment or comment:find "\\%s*[\r\n]" or comment:find("??/", 1, true) then return at end
    at = stop + 1
  end
end

---@param source string
---@return kiln.Include[]
function M.leading_includes(source)
  local includes, at = {}, source:match '^#line 1 "[^\n]*"\n()' or 1
  while #includes < INCLUDES_MAX do
    local from = skip_blanks(source, at)
    local header, after = source:match("^#[ \t]*include[ \t]*<([^>\\\r\n]+)>()", from)
    local rest = header and source:match("^[ \t]*([^\r\n]*)", after)
    if not rest or not (rest == "" or rest:find "^//[^\\]*$" or rest:find "^/%*[^*]*%*/%s*$") then
      break
    end
    includes[#includes + 1], at = { header = header, from = from, to = after - 1 }, after
  end
  return includes
end

--- Counts this source among those that begin a certain way, in all processes that share the cache,
--- and returns how many others have.
---@param name string
---@param source_digest string
---@return integer
local function count_sharer(name, source_digest)
  local count, last = (kiln.store.get(name) or "0 "):match "^(%d+) (.*)$"
  count = tonumber(count) or 0
  if last == source_digest then return count - 1 end
  if count <= SHARERS_TO_EXTEND then kiln.store.put(name, count + 1 .. " " .. source_digest) end
  return count
end

--- What the cache calls each run of includes, from the first alone to all of them.
---@param includes kiln.Include[]
---@param setting any
---@return string[]
local function names_of(includes, setting)
  local names, name = {}, kiln.hash(setting)
  for length, include in ipairs(includes) do
    name = kiln.hash { name, include.header }
    names[length] = name
  end
  return names
end

--- How many of the includes are worth a shared header. Each header costs a compile and much disk,
--- so one that exists is preferred to a longer one until that is well in demand.
---@param includes kiln.Include[]
---@param source string
---@param setting any all else that the header would depend on
---@return integer
---@return boolean is_lone whether no other source has begun that way, though some were expected
function M.shared_length(includes, source, setting)
  local digest = kiln.hash(source)
  local built, is_lone, wanted, wanted_name = 0, false, 0, nil
  for length, name in ipairs(names_of(includes, setting)) do
    local sharers = count_sharer("sources that begin " .. name, digest)
    if kiln.store.get("header for " .. name) then
      built, is_lone = length, sharers == 0
    elseif sharers >= (built > 0 and SHARERS_TO_EXTEND or SHARERS) then
      wanted, wanted_name = length, name
    end
  end
  if wanted > built then kiln.store.put("header for " .. wanted_name, "") end
  return math.max(built, wanted), is_lone and built > wanted
end

--- Notes that a header is being built for sources that will begin with all these includes.
---@param includes kiln.Include[]
---@param setting any
---@return integer
function M.expect(includes, setting)
  kiln.store.put("header for " .. names_of(includes, setting)[#includes], "")
  return #includes
end

--- The first `length` includes, as text.
---@param includes kiln.Include[]
---@param length integer
---@return string
function M.directives(includes, length)
  local lines = {}
  for i = 1, length do
    lines[i] = ("#include <%s>\n"):format(includes[i].header)
  end
  return table.concat(lines)
end

--- Splits the first `length` includes off into a header. Spaces take their place in the source, so
--- its lines and columns stay where they were.
---@param source string
---@param includes kiln.Include[]
---@param length integer
---@return string header
---@return string rest
function M.split(source, includes, length)
  local pieces, at = {}, 1
  for i = 1, length do
    local include = includes[i]
    pieces[i] = source:sub(at, include.from - 1) .. (" "):rep(include.to - include.from + 1)
    at = include.to + 1
  end
  return M.directives(includes, length), table.concat(pieces) .. source:sub(at)
end

return M
