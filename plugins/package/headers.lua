-- Collects the user's own headers that a kernel includes, for a package of sources to carry. Each
-- folder of the search path becomes a folder in the package, so that the compiler there finds the
-- same headers by the same rules.
local includes = require "kiln.plugins.lib.source.includes"
local kiln = require "kiln"

local M = {}

-- A link can give a header a second name, but only a cycle of links gives it ever more.
local NESTED_COPIES_MAX = 3

--- Removes "." and ".." from a relative path. Returns nil if the path leaves its folder.
---@param path string
---@return string?
local function within(path)
  local normalized, is_within = includes.normalize(path)
  return is_within and normalized or nil
end

--- Finds the header that an include names, as the compiler would.
---@param folders string[] the search path, with the source's own folder at index 0
---@param name string
---@param root integer? for a quoted name, the index of the folder that the includer is within
---@param beside string the includer's folder, relative to that one
---@return integer? root the index of the folder that has the header
---@return string name the header's path, relative to that folder
local function resolve(folders, name, root, beside)
  local function is_file(index, relative)
    local kind = kiln.files.kind(folders[index] .. "/" .. relative)
    return kind == "file" or kind == "program"
  end
  if folders[root] and is_file(root, beside .. name) then return root, beside .. name end
  for i = 1, #folders do
    if is_file(i, name) then return i, name end
  end
  return nil, name
end

--- Adds the headers that a text includes, and those that they include.
---@param found table<string, string> the headers' texts, by their names in the package
---@param folders string[] the search path, with the source's own folder at index 0
---@param text string
---@param root integer the index of the folder that the text is within
---@param beside string the text's folder, relative to that one
---@param open table<string, integer> how many of the headers that lead here have each text
local function follow(found, folders, text, root, beside, open)
  open[text] = (open[text] or 0) + 1
  for mark, name in text:gmatch '#%s*include%s*(["<])([^\n">/][^\n">]*)' do
    local index, relative = resolve(folders, name, mark == '"' and root or nil, beside)
    if index then
      local path = folders[index] .. "/" .. relative
      local inner = within(relative)
      if not inner then
        local format = "package: sources cannot carry %s: reach it through 'include_dirs'"
        kiln.fail("usage", format, path)
      end
      local copy = index .. "/" .. inner
      if not found[copy] then
        found[copy] = kiln.files.read(path)
        if open[found[copy]] == NESTED_COPIES_MAX then
          local format = "package: sources cannot carry %s: it includes itself by a cycle of links"
          kiln.fail("usage", format, path)
        end
        follow(found, folders, found[copy], index, copy:match "^%d+/(.-)[^/]*$", open)
      end
    end
  end
  open[text] = open[text] - 1
end

--- Gives the texts of a kernel's headers, by their names in the package. A name begins with "0/"
--- for a header beside the request's `file`, and with "1/" and so on for each of its
--- `include_dirs`.
---@param text string the kernel's source
---@param request table
---@return table<string, string>
function M.find(text, request)
  local found = {}
  local folders = { unpack(request.include_dirs or {}) }
  folders[0] = request.file and request.file:match "^(.*)/"
  follow(found, folders, text, 0, "", {})
  return found
end

return M
