-- This example builds a real project: Lua's library and its two programs, from 34 sources.
--
--   apt-get source lua5.4 && cd lua5.4-*/ && kiln run /path/to/this/lua.lua && out/lua -v
--
-- It lists no header, because kiln sees what each compile reads. Its paths are relative, so another
-- copy of the sources is built from the cache.
local kiln = require "kiln"

local FLAGS = { "-std=gnu99", "-O2", "-Wall", "-Wextra", "-DLUA_COMPAT_5_3", "-DLUA_USE_LINUX" }

kiln.on("compile", function(artifact)
  io.stderr:write(artifact.log)
end)

local mains = { lua = true, luac = true }
local members = {}
local names = kiln.files.list "src"
table.sort(names)
for _, name in ipairs(names) do
  local stem = name:match "^(.*)%.c$"
  local request = { file = "src/" .. name, flags = FLAGS, defaults = false, output = "object" }
  request.priority = #kiln.files.read(request.file) -- The longest compile should not start last.
  local object = stem and kiln.submit("c", request)
  if mains[stem] then
    mains[stem] = object
  elseif object then
    table.insert(members, object)
  end
end
local library = kiln.submit("c", { name = "lua", objects = members, output = "static" })
local results = { library }
for name, main in pairs(mains) do
  local request = { name = name, objects = { main }, libs = { library, "dl" }, flags = "-Wl,-E" }
  request.output = "executable"
  table.insert(results, kiln.submit("c", request))
end
for _, artifact in ipairs(kiln.wait(results)) do
  print(artifact.outcome, artifact:save "out")
end
