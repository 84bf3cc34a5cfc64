-- The step that precedes a link of device code. The vendors' linkers skip a file that has no
-- relocatable device code, and say nothing.
--
--   check_inputs.lua FILE...
local binaries = require "kiln.plugins.lib.gpu.binaries"
local kiln = require "kiln"

for _, path in ipairs { ... } do
  if binaries.is_relocatable(kiln.files.read(path)) == false then
    local remedy = "build it with relocatable = true"
    io.stderr:write(("error: %s has no relocatable device code: %s\n"):format(path, remedy))
    os.exit(1)
  end
end
