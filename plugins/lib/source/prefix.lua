-- Decides which of the `#include <...>` lines at the start of a source to precompile. A precompiled
-- header pays only if several sources share it, so the cache counts how many sources have begun
-- with each run of includes, among all the processes that use it.
local kiln = require "kiln"

local M = {}

local INCLUDES_MAX = 64
-- A header is chosen once this many other sources have begun the same way.
local SHARERS = 1
-- If a shorter header exists, a longer one needs this many.
local SHARERS_TO_EXTEND = 4

---@class kiln.Include
---@field header string
---@field from integer where the directive starts in the source
---@field to integer where it ends

--- Finds the next backslash or trigraph that may continue a line.
---@param source string
---@param start integer
---@return number position math.huge if there is none
local function find_continuation(source, start)
  local at = source:find("\\", start, true)
  while at and not source:find("^%s*[\r\n]", at + 1) do
    at = source:find("\\", at + 1, true)
  end
  return math.min(at or math.huge, source:find("??/", start, true) or math.huge)
end

--- Finds the position after any white space and comments. It stops at a comment that may be
--- continued onto the next line.
---@param source string
---@param at integer
---@return integer
local function skip_blanks(source, at)
  local continuation
  while true do
    at = source:match("^%s*()", at)
    local _, stop = source:find("^//[^\r\n]*", at)
    if source:find("^/%*", at) then
      _, stop = source:find("*/", at + 2, true)
    end
    if not stop then return at end
    continuation = continuation or find_continuation(source, at)
    if continuation <= stop then return at end
    at = stop + 1
  end
end

--- Lists the includes in angle brackets that precede all else in a source.
---@param source string
---@return kiln.Include[]
function M.leading_includes(source)
  local includes = {}
  local at = source:match '^#line 1 "[^\n]*"\n()' or 1
  while #includes < INCLUDES_MAX do
    local from = skip_blanks(source, at)
    local header, after = source:match("^#[ \t]*include[ \t]*<([^>\\\r\n]+)>()", from)
    if not header then break end
    local rest = source:match("^[ \t]*([^\r\n]*)", after)
    local is_blank = rest == "" or rest:find "^//[^\\]*$" or rest:find "^/%*[^*]*%*/%s*$"
    if not is_blank then break end
    includes[#includes + 1] = { header = header, from = from, to = after - 1 }
    at = after
  end
  return includes
end

--- Counts a source among those that begin a certain way, and returns how many others have. The
--- stored value is "COUNT DIGEST", with the last source's digest so that a repeat does not count.
---@param name string the counter's name in the cache
---@param source_digest string
---@return integer
local function count_sharer(name, source_digest)
  local count, last = (kiln.store.get(name) or "0 "):match "^(%d+) (.*)$"
  count = tonumber(count) or 0
  if last == source_digest then return count - 1 end
  if count <= SHARERS_TO_EXTEND then kiln.store.put(name, count + 1 .. " " .. source_digest) end
  return count
end

--- Gives a name in the cache to each run of includes, from the first alone to all of them.
---@param includes kiln.Include[]
---@param context any plain data: all else that a header would depend on
---@return string[]
function M.names(includes, context)
  local names = {}
  local name = kiln.hash(context)
  for length, include in ipairs(includes) do
    name = kiln.hash { name, include.header }
    names[length] = name
  end
  return names
end

--- Decides how many of the includes to precompile. Each header costs a compile and much disk, so an
--- existing header is preferred to a longer one until the longer one is well in demand.
---@param includes kiln.Include[]
---@param source string
---@param context any plain data: all else that the header would depend on
---@return integer length 0 for no header
---@return boolean is_lone whether the header was expected, but no other source has used it
function M.shared_length(includes, source, context)
  local digest = kiln.hash(source)
  local built = 0 -- the length of the longest header that has been chosen
  local is_lone = false
  local wanted = 0 -- the length of the longest header that is in demand and not yet chosen
  local wanted_name
  for length, name in ipairs(M.names(includes, context)) do
    local sharers = count_sharer("sources that begin " .. name, digest)
    if kiln.store.get("header for " .. name) then
      built = length
      is_lone = sharers == 0
    elseif sharers >= (built > 0 and SHARERS_TO_EXTEND or SHARERS) then
      wanted = length
      wanted_name = name
    end
  end
  if wanted > built then kiln.store.put("header for " .. wanted_name, "") end
  return math.max(built, wanted), is_lone and built > wanted
end

--- Notes that a header is being built for sources that will begin with all these includes.
---@param includes kiln.Include[]
---@param context any plain data: all else that the header would depend on
---@return integer length the number of includes
function M.expect(includes, context)
  kiln.store.put("header for " .. M.names(includes, context)[#includes], "")
  return #includes
end

--- Writes the first `length` includes as text.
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
---@return kiln.Piece[] rest
function M.split(source, includes, length)
  local pieces = {}
  local at = 1
  for i = 1, length do
    local include = includes[i]
    table.insert(pieces, { source, at, include.from - 1 })
    table.insert(pieces, (" "):rep(include.to - include.from + 1))
    at = include.to + 1
  end
  table.insert(pieces, { source, at })
  return M.directives(includes, length), pieces
end

return M
