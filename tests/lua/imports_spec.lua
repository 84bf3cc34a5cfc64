-- Imports point one way: plugins, then lua/kiln, then the core. See docs/architecture.md.
local disk = require "support.disk"
local plain = require "kiln.base.plain"
local process = require "support.process"

-- kernel:tune is a kernel's method, and a contest is of kernels. It is loaded when first called.
local UPWARD = { ["kiln.jit"] = "kiln.tune.kernels" }
local COMPILERS = "gcc g%+%+ clang gfortran icpx nvcc nvrtc hipcc hiprtc triton halide"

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

--- What each module requires, as it loads or later.
local function imports()
  local graph = {}
  for path, text in pairs(sources("*.lua", "lua", "plugins")) do
    local name = path:gsub("^lua/", ""):gsub("^plugins", "kiln/%0"):sub(1, -5):gsub("/", ".")
    graph[name] = {}
    for other in text:gmatch '[^\']require[ (]"(kiln[%w_.]*)"' do
      if other ~= UPWARD[name] then table.insert(graph[name], other) end
    end
  end
  return graph
end

local function is_plugin(name)
  return name:find "^kiln%.plugins%." ~= nil
end

it("plugins require only kiln and plugins/lib, and the runtime requires no plugin", function()
  for name, others in pairs(imports()) do
    for _, other in ipairs(others) do
      local is_shared = other == "kiln" or other:find "^kiln%.plugins%.lib%."
      local is_allowed = is_plugin(name) and is_shared or not (is_plugin(name) or is_plugin(other))
      assert(is_allowed, name .. " requires " .. other)
    end
  end
end)

it("no module's imports lead back to it", function()
  local graph, states = imports(), {}
  local function visit(name, trail)
    assert(states[name] ~= "open", trail)
    if states[name] then return end
    states[name] = "open"
    for _, other in ipairs(graph[name] or {}) do
      visit(other, trail .. " > " .. other)
    end
    states[name] = "done"
  end
  for _, name in ipairs(plain.sorted_keys(graph)) do
    visit(name, name)
  end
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
