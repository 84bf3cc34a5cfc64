-- The user's own headers that a kernel includes, for a package of sources to carry.
local kiln = require "kiln"

local M = {}

-- A link can give a header a second name, but only a cycle of links gives it ever more.
local NESTED_COPIES_MAX = 3

--- A relative path without its "." and "..", or nil if it leaves its folder.
---@param path string
---@return string?
local function within(path)
  local parts = {}
  for part in path:gmatch "[^/]+" do
    if part == ".." and not table.remove(parts) then return nil end
    parts[#parts + 1] = part ~= "." and part ~= ".." and part or nil
  end
  return table.concat(parts, "/")
end

--- Adds what a text includes. Each folder searched becomes one in the package, so the compiler
--- finds the same header by the same rules.
---@param found table<string, string>
---@param folders string[]
---@param text string
---@param root integer which folder the text is within, or 0
---@param beside string and where in it
---@param open table<string, integer> how many of the headers that lead here have each text
local function follow(found, folders, text, root, beside, open)
  open[text] = (open[text] or 0) + 1
  for mark, name in text:gmatch '#%s*include%s*(["<])([^\n">/][^\n">]*)' do
    local places = { mark == '"' and folders[root] and { root, beside .. name } or nil }
    for i = 1, #folders do
      places[#places + 1] = { i, name }
    end
    for _, place in ipairs(places) do
      local path, inner = folders[place[1]] .. "/" .. place[2], within(place[2])
      local kind = kiln.files.kind(path)
      if kind == "file" or kind == "program" then
        if not inner then
          local format = "package: sources cannot carry %s: reach it through 'include_dirs'"
          kiln.fail("usage", format, path)
        end
        local copy = place[1] .. "/" .. inner
        if not found[copy] then
          found[copy] = kiln.files.read(path)
          if open[found[copy]] == NESTED_COPIES_MAX then
            local format =
              "package: sources cannot carry %s: it includes itself by a cycle of links"
            kiln.fail("usage", format, path)
          end
          follow(found, folders, found[copy], place[1], copy:match "^%d+/(.-)[^/]*$", open)
        end
        break
      end
    end
  end
  open[text] = open[text] - 1
end

--- Headers by their new names: "0/" and the rest for those beside a `file`, and "1/" and so on for
--- those in each of `include_dirs`.
---@param text string
---@param request table
---@return table<string, string>
function M.find(text, request)
  local found, folders = {}, { unpack(request.include_dirs or {}) }
  folders[0] = request.file and request.file:match "^(.*)/"
  follow(found, folders, text, 0, "", {})
  return found
end

return M
