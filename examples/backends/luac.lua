-- A backend with a warm worker, which compiles Lua to bytecode. This file is the worker too: when
-- it is run with the argument "worker", it serves jobs and never returns.
local kiln = require "kiln"

if ... == "worker" then
  -- A real compiler would be loaded here, once.
  kiln.serve(function(input, output)
    local chunk, reason = loadfile(input)
    local file = assert(io.open(output, "wb"))
    assert(file:write(string.dump(chunk or error(reason, 0))))
    assert(file:close())
  end)
end

local this_file = debug.getinfo(1, "S").source:sub(2)

return {
  name = "luac",
  options = { source = { type = "text", required = true } },
  plan = function(request)
    return {
      worker = { kiln.program, "run", this_file, "worker" },
      files = { ["module.lua"] = request.source },
      steps = { { "module.lua", "module.bin", warm = true } },
      outputs = { "module.bin" },
      inputs = { this_file },
    }
  end,
  load = function(artifact)
    return assert(loadfile(artifact:path()))
  end,
}
