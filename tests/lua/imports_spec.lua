-- The tree's layers: imports point one way, among files and among folders, in Lua and in C.
-- docs/internals/architecture.md draws them.
local disk = require "support.disk"
local plain = require "kiln.base.plain"
local process = require "support.process"

local COMPILERS = "gcc g%+%+ clang gfortran icpx nvcc nvrtc hipcc hiprtc triton halide"

-- The manual gives these modules' names, so they stay where they are.
local PUBLIC_LIBRARIES = {
  ["plugins/lib/dialects/c.lua"] = true,
  ["plugins/lib/python/init.lua"] = true,
  ["plugins/lib/triton/descriptors.lua"] = true,
}

--- The text of each file under some folders, by its path from the root.
local function sources(pattern, ...)
  local texts = {}
  for _, folder in ipairs { ... } do
    local found = process.run { "find", disk.root .. "/" .. folder, "-name", pattern }
    for path in found:gmatch "[^\n]+" do
      texts[path:sub(#disk.root + 2)] = disk.read(path)
    end
  end
  return texts
end

local function add_edge(graph, from, to)
  graph[from] = graph[from] or {}
  if from ~= to then graph[from][to] = true end
end

--- Maps each Lua file to the files that it requires, as it loads or later.
local function lua_imports()
  local texts = sources("*.lua", "lua", "plugins")
  -- The public module is one of the layers. It lies beside their folder only for LUA_PATH's sake.
  texts["lua/kiln/init.lua"] = texts["lua/kiln.lua"]
  texts["lua/kiln.lua"] = nil
  local paths = {}
  for path in pairs(texts) do
    local name = path:gsub("^lua/", ""):gsub("^plugins", "kiln/%0"):gsub("%.lua$", "")
    paths[name:gsub("/init$", ""):gsub("/", ".")] = path
  end
  local graph = {}
  for path, text in pairs(texts) do
    for name in text:gsub("%-%-[^\n]*", ""):gmatch '[^\']require[ (]"(kiln[%w_.]*)"' do
      if not name:find "%.$" then
        add_edge(graph, path, assert(paths[name], path .. " requires " .. name))
      end
    end
  end
  return graph
end

--- Maps each C module to those that it includes or calls. A module is a source with its header.
local function c_imports()
  local texts = sources("*.[ch]", "core")
  for path, text in pairs(sources("*.cpp", "core")) do
    texts[path] = text
  end
  local definers = {}
  for path, text in pairs(texts) do
    texts[path] = text:gsub("/%*.-%*/", ""):gsub("//[^\n]*", "")
    for name in texts[path]:gmatch "\n%a[^\n(;=]-%f[%w_](kiln_[%w_]+)%b()%s*{" do
      definers[name] = path:gsub("%.%a+$", "")
    end
  end
  local graph = {}
  for path, text in pairs(texts) do
    local module = path:gsub("%.%a+$", "")
    for header in text:gmatch '#include "(.-)"' do
      for _, folder in ipairs { path:match "^.*/", "core/", "core/include/" } do
        if texts[folder .. header] then add_edge(graph, module, folder .. header:sub(1, -3)) end
      end
    end
    -- A header may declare what several sources define, so only uses outside prototypes count.
    for name in text:gsub("\n%a[^\n(;=]-%b()[^\n{]*;", ""):gmatch "%f[%w_]kiln_[%w_]+" do
      if definers[name] then add_edge(graph, module, definers[name]) end
    end
  end
  return graph
end

--- Redraws each edge between the two siblings, files or folders, at which its ends' paths part.
local function among_siblings(graph)
  local siblings = {}
  for from, targets in pairs(graph) do
    for to in pairs(targets) do
      local shared = 0
      for slash in from:gmatch "()/" do
        if from:sub(1, slash) == to:sub(1, slash) then shared = slash end
      end
      local near = from:sub(1, shared) .. from:match("^[^/]*/?", shared + 1)
      local far = to:sub(1, shared) .. to:match("^[^/]*/?", shared + 1)
      siblings[near] = siblings[near] or {}
      siblings[near][far] = from .. " > " .. to
    end
  end
  return siblings
end

--- Lists the cycles among siblings, each as the imports that make it. A cycle of files anywhere
--- shows as one among the siblings of the deepest folder that holds it whole.
local function cycles(imports)
  local graph = among_siblings(imports)
  local found, trail, depths = {}, {}, {}
  local function visit(node)
    depths[node] = #trail + 1
    for _, other in ipairs(plain.sorted_keys(graph[node] or {})) do
      table.insert(trail, graph[node][other])
      if depths[other] then table.insert(found, table.concat(trail, ", ", depths[other])) end
      if depths[other] == nil then visit(other) end
      table.remove(trail)
    end
    depths[node] = false
  end
  for _, node in ipairs(plain.sorted_keys(graph)) do
    if depths[node] == nil then visit(node) end
  end
  return table.concat(found, "\n")
end

--- The backend that a file belongs to, or "lib", or nil for a file of the runtime.
local function plugin_of(path)
  return path:match "^plugins/([^/.]+)"
end

--- Maps each plugin file to the files that it uses. Beside the modules that it requires, those are
--- the scripts and data of plugins/lib whose names its code mentions.
local function plugin_uses()
  local graph = lua_imports()
  local code = sources("*.*", "plugins")
  for path, text in pairs(code) do
    code[path] = text:gsub(path:find "%.lua$" and "%-%-[^\n]*" or "#[^\n]*", "")
  end
  for used in pairs(sources("*.*", "plugins/lib")) do
    local name = used:match "([^/]*)%.py$" or used:match "lib/.*"
    for path, text in pairs(code) do
      if text:find(name, 1, true) then add_edge(graph, path, used) end
    end
  end
  return graph
end

--- Lists the backends that use each file, directly or through other files.
local function users_by_file(graph)
  local users = {}
  local function visit(path, backend)
    users[path] = users[path] or {}
    if users[path][backend] then return end
    users[path][backend] = true
    for target in pairs(graph[path] or {}) do
      visit(target, backend)
    end
  end
  for path in pairs(graph) do
    local backend = plugin_of(path)
    if backend and backend ~= "lib" then visit(path, backend) end
  end
  return users
end

it("plugins/lib holds only public modules, and what two backends share", function()
  local users = users_by_file(plugin_uses())
  local unshared = {}
  for _, path in ipairs(plain.sorted_keys(sources("*.*", "plugins/lib"))) do
    local backends = plain.sorted_keys(users[path] or {})
    if #backends < 2 and not PUBLIC_LIBRARIES[path] then
      table.insert(unshared, ("%s is used by %s"):format(path, backends[1] or "no backend"))
    end
  end
  assert.equal("", table.concat(unshared, "\n"))
end)

describe("imports", function()
  it("form no cycle among Lua's files or folders", function()
    assert.equal("", cycles(lua_imports()))
  end)

  it("form no cycle among C's files or folders", function()
    assert.equal("", cycles(c_imports()))
  end)

  it("are seen by these tests, and so is a cycle that only folders form", function()
    assert.is_true(lua_imports()["lua/kiln/init.lua"]["lua/kiln/engine/init.lua"])
    assert.is_true(c_imports()["core/runner/main"]["core/runner/job"])
    assert.is_true(c_imports()["core/lua/module"]["core/lua/codec"])
    local graph = { ["a/x"] = { ["b/x"] = true }, ["b/y"] = { ["a/y"] = true } }
    assert.equal("a/x > b/x, b/y > a/y", cycles(graph))
  end)

  it(
    "of a plugin are kiln, plugins/lib and its own folder, and the runtime has no plugin",
    function()
      for path, targets in pairs(lua_imports()) do
        local own = plugin_of(path)
        for target in pairs(targets) do
          local other = plugin_of(target)
          local is_public = own and (target == "lua/kiln/init.lua" or other == "lib")
          assert(own == other or is_public, path .. " requires " .. target)
        end
      end
    end
  )
end)

it("the core and the runtime name no compiler, outside comments and directives", function()
  local code = {}
  for path, text in pairs(sources("*.[ch]", "core")) do
    code[path] = text:gsub("/%*.-%*/", ""):gsub("//[^\n]*", ""):gsub("\n%s*#[^\n]*", "")
  end
  for path, text in pairs(sources("*.lua", "lua")) do
    code[path] = text:gsub("%-%-[^\n]*", "")
  end
  for path, text in pairs(code) do
    for name in COMPILERS:gmatch "%S+" do
      assert(not text:lower():find("%f[%w]" .. name .. "%f[%W]"), path .. " names " .. name)
    end
  end
end)
