-- Compiles kiln's Lua modules into one file of bytecode, which loads faster than their sources.
-- The build runs `luajit pack.lua FILE... > PACK`, and core/lua/modules.c describes the format.
local paths = { ... } ---@type string[]

--- The modules that every process loads are near the top of the tree. Sorting by depth puts them
--- on the same few pages.
---@param path string
---@return string
local function sort_key(path)
  local _, depth = path:gsub("/", "")
  return depth .. path
end

---@param path string such as "kiln/store/init.lua"
---@return string name such as "kiln.store"
local function module_name(path)
  return (path:gsub("%.lua$", ""):gsub("/init$", ""):gsub("/", "."))
end

table.sort(paths, function(a, b)
  return sort_key(a) < sort_key(b)
end)

local index = {}
local chunks = {}
local offset = 0
for i, path in ipairs(paths) do
  chunks[i] = string.dump(assert(loadfile(path)))
  index[i] = (" %s=%d,%d"):format(module_name(path), offset, #chunks[i])
  offset = offset + #chunks[i]
end
assert(io.write(table.concat(index), "\n", table.concat(chunks)))
