-- For the build: `pack.lua FILE... > PACK` compiles modules, as core/lua/modules.c reads them.
local inspect = require "jit.util" ---@type any

local paths = { ... } ---@type string[]

-- A constructor such as `{ a = x }` copies a template that has the key, with nil for its value.
-- Before 2024, LuaJIT leaves such keys out of bytecode, and the table then grows through every size
-- at three times the cost. So they are dumped with a marker, which is then overwritten with nil.
local MARKER, DUMPED_MARKER = 0xFDFBF7E, string.char(3, 0xFE, 0xFE, 0xFE, 0x7E)
local DUMPED_NIL = string.char(0x80, 0x80, 0x80, 0x80, 0) -- its tag, padded to the same length

--- `next` refuses a key that a table has no place for.
---@param template table
---@param names table<string, true>
---@return integer marked
local function mark_template(template, names)
  local marked = 0
  for name in pairs(names) do
    if template[name] == nil and pcall(next, template, name) then
      template[name], marked = MARKER, marked + 1
    end
  end
  return marked
end

---@param prototype any
---@param always table<string, true> names to try beside its constants
---@return integer marked
local function mark_templates(prototype, always)
  local names, constants, marked = {}, {}, 0
  for i = 1, inspect.funcinfo(prototype).gcconsts do
    constants[i] = inspect.funck(prototype, -i)
    if type(constants[i]) == "string" then names[constants[i]] = true end
  end
  for _, constant in ipairs(constants) do
    if type(constant) == "table" then
      marked = marked + mark_template(constant, names) + mark_template(constant, always)
    elseif type(constant) == "proto" then
      marked = marked + mark_templates(constant, always)
    end
  end
  return marked
end

---@param path string
---@return string
local function compile(path)
  local file, given_nil = assert(io.open(path)), {}
  local source = file:read "*a"
  file:close()
  for name in source:gmatch "([%w_]+) = nil" do
    given_nil[name] = true
  end
  local chunk = assert(load(source, "@" .. path))
  local marked = mark_templates(chunk, given_nil)
  local bytecode, found = string.dump(chunk):gsub(DUMPED_MARKER, DUMPED_NIL)
  assert(found == marked, "this LuaJIT's bytecode is not as pack.lua expects")
  return bytecode
end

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
  chunks[i] = compile(path)
  assert(
    io.write(
      (" %s=%d,%d"):format(path:sub(1, -5):gsub("/init$", ""):gsub("/", "."), size, #chunks[i])
    )
  )
  size = size + #chunks[i]
end
assert(io.write("\n", table.concat(chunks)))
