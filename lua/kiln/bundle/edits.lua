-- Finds the user's files that have changed since an entry was bundled. A machine that only serves
-- lacks them, which counts as no edit.
local config = require "kiln.base.config"
local contents = require "kiln.bundle.contents"
local core = require "kiln.base.core"
local files = require "kiln.base.files"
local identities = require "kiln.bundle.identities"

local M = {}

---@param source kiln.Source
---@param content kiln.Content
---@return boolean
local function matches(source, content)
  -- The first release recorded no `rest`.
  return content.digest == source.digest and (not source.rest or content.rest == source.rest)
end

---@param source kiln.Source
---@param folder string
---@return string? path
local function find_new_name(source, folder)
  for _, name in ipairs(files.list(folder)) do
    local path = folder .. "/" .. name
    local is_new = not (source.names[name] or contents.is_exempt(path))
    if is_new and core.real_path(path) ~= core.real_path(config.values.bundle) then return path end
  end
  return nil
end

--- A backend may share its file with a program, whose edits are nothing to it.
---@param asked kiln.Asked
---@param source kiln.Source
---@param path string where it would be here
---@return string? path
local function find_change(asked, source, path)
  if contents.is_exempt(path) then return nil end
  local content = contents.of_file(path)
  if not content then return source.names and find_new_name(source, path) end
  if matches(source, content) then return nil end
  local is_same_code = source.code and source.code == contents.of_backend(asked.backend)
  return not is_same_code and path or nil
end

--- Whether a request reaches into a folder by its full path, wherever it is made from.
---@param asked kiln.Asked
---@param folder string
---@return boolean
local function names_folder(asked, folder)
  local inner = {}
  for i, root in ipairs(asked.roots) do
    inner[i] = identities.split({ folder }, root) > 0 and root or ""
  end
  local words = identities.words(asked, inner)
  for _, name in ipairs(asked.backend.env or {}) do
    words[#words + 1] = os.getenv(name)
  end
  return table.concat(words, " "):find(folder:gsub("%p", "%%%0") .. "%f[^%w_.-]") ~= nil
end

--- The roots of the recording that have moved, and that the request still uses where they were.
---@param asked kiln.Asked
---@param record kiln.SealedRequest
---@return table<integer, string>
local function earlier_roots(asked, record)
  local roots = {}
  local has_same_file = asked.roots[2] and asked.place == record.place
  for i, root in ipairs(record.roots or {}) do
    if root ~= asked.roots[i] and (has_same_file or names_folder(asked, root)) then
      roots[i] = root
    end
  end
  return roots
end

--- A file that is here and is not as it was.
---@param asked kiln.Asked
---@param record kiln.SealedRequest
---@param sources kiln.Source[]
---@return string? path
function M.find(asked, record, sources)
  local earlier = sources[1] and earlier_roots(asked, record)
  for _, source in ipairs(sources) do
    local root, old_root = asked.roots[source.root], earlier[source.root]
    local path = find_change(asked, source, root and root .. "/" .. source.path or source.path)
      or old_root and find_change(asked, source, old_root .. "/" .. source.path)
    if path then return path end
  end
  return nil
end

--- The same file in another folder is the same kernel only if what it read beside it is there too.
---@param asked kiln.Asked
---@param sources kiln.Source[]
---@return string? path of one that is missing or differs
function M.find_beside(asked, sources)
  for _, source in ipairs(sources) do
    local path = ("%s/%s"):format(asked.roots[2], source.path)
    local is_wanted = source.root == 2 and not source.code and not contents.is_exempt(path)
    if is_wanted and not matches(source, contents.of_file(path) or { digest = "" }) then
      return path
    end
  end
  return nil
end

return M
