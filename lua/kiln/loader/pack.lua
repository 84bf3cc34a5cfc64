-- For the build: `pack.lua FILE... > PACK` compiles modules, as core/bind/modules.c reads them.
local paths = { ... } ---@type string[]

--- What every process loads is near the top of the tree, and so comes to share pages.
---@param path string
---@return string
local function rank(path)
  return select(2, path:gsub("/", "")) .. path
end

table.sort(paths, function(a, b)
  return rank(a) < rank(b)
end)
local chunks, size = {}, 0
for i, path in ipairs(paths) do
  chunks[i] = string.dump(assert(loadfile(path)))
  assert(io.write((" %s=%d,%d"):format(path:sub(1, -5):gsub("/", "."), size, #chunks[i])))
  size = size + #chunks[i]
end
assert(io.write("\n", table.concat(chunks)))
