-- growth_hits WORK COUNT: the CPU time to load so many libraries, or to use so many outputs.
local kiln = require "kiln"

local count, WORKS = tonumber(arg[2]), {}

local function with_many_outputs(content)
  local files, names = {}, {}
  for i = 1, count do
    names[i] = "f" .. i
    files[names[i]] = content
  end
  return kiln.build("command", { files = files, steps = {}, outputs = names })
end

local function loading_by(open)
  local folder, loaded = kiln.config.cache_dir .. "-copies", {}
  with_many_outputs(kiln.build("c", { source = "int n;" }):file()):save(folder)
  return function()
    for i = 1, count do
      table.insert(loaded, open(folder .. "/f" .. i))
    end
  end
end

function WORKS.libraries()
  return loading_by(kiln.library)
end

function WORKS.dlopen()
  return loading_by(require("ffi").load)
end

function WORKS.outputs()
  local artifact = with_many_outputs "x"
  return function()
    for _, name in ipairs(artifact:outputs()) do
      assert(artifact:path(name) and artifact:read(name) == "x")
    end
    artifact:save(kiln.config.cache_dir .. "-copies")
  end
end

local work = WORKS[arg[1]]()
local start = os.clock()
work()
print(require("dkjson").encode { seconds = os.clock() - start })
