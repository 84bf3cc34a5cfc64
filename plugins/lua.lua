-- The `lua` backend caches generated Lua modules. Another process can load a module by its key
-- alone, the caller can give it values that are not in the key, and a line map makes its errors
-- name the generator's lines.
local kiln = require "kiln"

local modules = setmetatable({}, { __mode = "v" }) ---@type table<string, any> shared ones, by key

--- Writes a line map as text. The numbers are padded so that sorting the text sorts the lines.
---@param lines table<integer, string> such as { [3] = "gen.lua:12" }, from line 3 to the next key
---@return string map a line "NUMBER PLACE" for each entry
local function encode_map(lines)
  local list = {}
  for line, place in pairs(lines) do
    if type(line) ~= "number" or type(place) ~= "string" or place:find "\n" then
      kiln.fail("usage", 'lines maps line numbers to places, as in { [3] = "generator.lua:12" }')
    end
    list[#list + 1] = ("%010d %s\n"):format(line, place)
  end
  table.sort(list)
  return table.concat(list)
end

--- Compiles a module and registers its line map. The map is tied to the module's globals: every
--- function of the module refers to them, so the map lasts as long as any function can run.
---@param source string
---@param map string as `encode_map` writes it
---@param globals table
---@return function
local function compile(source, map, globals)
  local name = "generated-" .. kiln.hash({ source, map }):sub(1, 12)
  local places = {}
  for line, place in map:gmatch "(%d+) ([^\n]*)" do
    places[#places + 1] = { tonumber(line), place }
  end
  if places[1] then kiln.lines.map(name, places, globals) end
  local chunk, reason = load(source, "=" .. name, "t", globals)
  return chunk or kiln.fail("compile", kiln.lines.translate(reason or ""))
end

---@param request kiln.Request
---@return kiln.Plan|kiln.Artifact
local function plan(request)
  if (request.source == nil) == (request.key == nil) then
    kiln.fail("usage", "lua needs either 'source', or the 'key' of a module that was built")
  end
  if request.key then
    return kiln.find(request.key)
      or kiln.fail("usage", "no module in the cache has the key %s", request.key)
  end
  local map = encode_map(request.lines)
  compile(request.source, map, {}) -- A syntax error is reported now, and is never cached.
  return {
    files = { ["module.lua"] = request.source, lines = map },
    steps = {},
    outputs = { "module.lua", "lines" },
  }
end

--- Runs a module. A request with `values` gets a fresh instance; other requests share one, as
--- callers of `require` do.
---@param artifact kiln.Artifact
---@param request kiln.Request
---@return any
local function load_module(artifact, request)
  if not request.values and modules[artifact.key] then return modules[artifact.key] end
  local globals = {}
  for name, value in pairs(request.values or {}) do
    globals[name] = value
  end
  setmetatable(globals, { __index = _G })
  local chunk = compile(artifact:read "module.lua", artifact:read "lines", globals)
  local ok, module = xpcall(chunk, kiln.traceback)
  if not ok then error(module, 0) end
  if module == nil then module = globals end
  if not request.values then modules[artifact.key] = module end
  return module
end

return {
  name = "lua",
  options = {
    source = { type = "text", doc = "the module's text" },
    key = { type = "string", doc = "in place of source, the key of a module built before" },
    lines = { type = "table", default = {}, doc = "line numbers and their generator's places" },
    values = { type = "table", doc = "globals for the module; not in the key" },
  },
  examples = { good = { source = "return 1" }, bad = { source = "return return" } },
  -- A module runs on any CPU, and `values` only matter when it is loaded.
  bundle = { cpu = false, ignores = { "values" } },
  plan = plan,
  load = load_module,
}
