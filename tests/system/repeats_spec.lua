-- A key that one process asks for again and again.
local disk = require "support.disk"
local kiln = require "kiln"
local probe = require "support.probe"

local box = require "support.sandbox"(before_each, after_each)

local function kernel()
  probe.define(box:path "second/a.h", 1)
  disk.make_folder(box:path "first")
  local build = probe.kernel("#include <a.h>", { include_dirs = { "first", "second" } })
  for _ = 1, 4 do
    probe.age()
    assert.matches("^1 ", build())
  end
  return build
end

describe("asking again", function()
  for change, name in pairs { edited = "second/a.h", shadowed = "first/a.h" } do
    it("sees a header that is " .. change, function()
      local build = kernel()
      probe.define(box:path(name), 2)
      assert.equal("2 compiled", build())
    end)
  end

  it("sees another compiler on PATH", function()
    local build = kernel()
    os.execute(("chmod +x '%s'"):format(box:write("bin/gcc", "#!/bin/sh\nexit 1")))
    box:setenv("PATH", box:path "bin" .. ":" .. os.getenv "PATH")
    assert.equal("compile error", build())
  end)

  it("sees an output that is damaged, and a cache that is deleted", function()
    local build = kernel()
    local path = kiln.find(disk.list(box.cache .. "/v1/objects")[1]:match "(%x+)%-%x+$"):path()
    os.remove(path)
    disk.write(path, "junk")
    assert.equal("1 compiled", build())
    build = kernel()
    disk.remove(box.cache)
    assert.equal("1 compiled", build())
  end)

  it("opens no file but its output, and the folder that locks the index", function()
    local script = [[
      local probe = require "support.probe"
      for round = 1, 5 do
        probe.age()
        if round == 5 then io.open "/begin" end
        kiln.build("c", { source = "#include <stdio.h>" })
      end
      io.open "/end"]]
    box:run(script, { wrapper = { "strace", "-o", "trace", "-e", "trace=openat" } })
    local trace = disk.read(box:path "trace"):gsub("[^\n]*O_PATH[^\n]*\n", "")
    trace = trace:gsub('[^\n]*/v1", O_RDONLY[^\n]*O_DIRECTORY[^\n]*\n', "")
    assert.matches("/begin[^\n]*\n[^\n]*/kernel%.so[^\n]*\n[^\n]*/end", trace)
  end)
end)
