-- Outputs are hashed whenever they are handed out. The damage here moves no timestamp.
local disk = require "support.disk"
local kiln = require "kiln"
local map = require "support.mapping"
local probe = require "support.probe"
local store = require "support.store"

local box = require "support.sandbox"(before_each, after_each)

--- Gives a function that turns the word "sound" in a file into "round", as one bad bit does.
local function prepare_rot(path)
  local mapping, offset = map(path), assert(disk.read(path):find "sound") - 1
  mapping:write("s", offset)
  probe.age()
  return function()
    mapping:write("r", offset)
    mapping:close()
  end
end

local function word_in(library)
  return require("ffi").string(library.word())
end

local KERNEL = {
  source = 'const char *word(void) { return "sound"; }',
  functions = { word = "const char *(void)" },
}

local function pair()
  local files = { a = "sound", b = "sound" }
  return kiln.build("command", { files = files, steps = {}, outputs = { "a", "b" } })
end

local function staged(file)
  return kiln.build("command", { files = { copy = file }, steps = {}, outputs = { "copy" } }):read()
end

describe("a flipped bit", function()
  for _, hits in ipairs { 1, 5 } do
    it(("is a miss after %d hits"):format(hits), function()
      local rot = prepare_rot(pair():path "b")
      for _ = 1, hits do
        assert.equal("cached", pair().outcome)
      end
      rot()
      assert.equal("compiled", pair().outcome)
    end)
  end

  local USES = {
    read = function(artifact, name)
      return artifact:read(name)
    end,
    ["asked for its path"] = function(artifact, name)
      return disk.read(artifact:path(name))
    end,
    saved = function(artifact, name)
      artifact:save "saved"
      return disk.read("saved/" .. name)
    end,
    staged = function(_, _, file)
      return staged(file)
    end,
  }
  for how, use in pairs(USES) do
    for _, name in ipairs { "a", "b" } do
      it(("is mended when output %s of a held artifact is %s"):format(name, how), function()
        local rot = prepare_rot(pair():path(name))
        local artifact = pair()
        local file = artifact:file(name)
        assert.equal("sound", artifact:read(name))
        rot()
        assert.equal("sound", use(artifact, name, file))
        assert.matches("was damaged", box.warnings[1])
      end)
    end
  end

  it("is mended when a held artifact is loaded", function()
    local rot = prepare_rot(kiln.build("c", KERNEL):path())
    local artifact = kiln.build("c", KERNEL)
    rot()
    assert.equal("sound", word_in(artifact:load()))
  end)

  it("is not run again by a process that has the damaged file loaded", function()
    local rot = prepare_rot(kiln.build("c", KERNEL):path())
    local old = kiln.load("c", KERNEL)
    rot()
    assert.equal("round", word_in(old))
    local new = kiln.load("c", KERNEL)
    assert.equal("sound", word_in(new))
    assert.equal(kiln.address(new, "word"), kiln.address(kiln.load("c", KERNEL), "word"))
    kiln.close(old)
  end)

  it("is mended in an artifact that a held one is linked to", function()
    local part = kiln.build("c", { source = 'const char *part(void) { return "sound"; }' })
    local rot = prepare_rot(part:path())
    local artifact = kiln.build("c", {
      source = "const char *part(void); const char *word(void) { return part(); }",
      functions = KERNEL.functions,
      libs = { part },
    })
    rot()
    assert.equal("sound", word_in(artifact:load()))
  end)

  it("is mended in what a request links to, when that is repeated at once", function()
    local part = kiln.build("c", { source = 'const char *part(void) { return "sound"; }' })
    local rot = prepare_rot(part:path())
    local request = {
      source = "const char *part(void); const char *word(void) { return part(); }",
      functions = KERNEL.functions,
      libs = { part },
    }
    kiln.build("c", request)
    rot()
    assert.equal("sound", word_in(kiln.load("c", request)))
  end)

  it("is mended in an old artifact that a backend hands back", function()
    local artifact = kiln.build("c", KERNEL)
    prepare_rot(artifact:path())()
    kiln.backend {
      name = "handing_back",
      plan = function()
        return artifact
      end,
    }
    assert.equal("sound", word_in(kiln.load("handing_back", {})))
  end)

  it("is mended if the output is lost while its backend loads it", function()
    local losses = 1
    kiln.backend {
      name = "losing",
      plan = function()
        return { files = { a = "sound" }, steps = {}, outputs = { "a" } }
      end,
      load = function(artifact)
        local path = artifact:path()
        if losses > 0 then os.remove(path) end
        losses = losses - 1
        return (kiln.files.read(path))
      end,
    }
    assert.equal("sound", kiln.load("losing", {}))
    losses = math.huge
    assert.matches("No such file", tostring(box.failure(kiln.load, "losing", {})))
  end)

  it("is mended in what was unpacked from a bundle", function()
    local request = [[
      local request = { files = { a = "sound" }, steps = {}, outputs = { "a" } }
      local artifact = require("kiln").build("command", request)]]
    local script = box:write("record.lua", request)
    box:kiln("bundle", "record", "bundle", "--", disk.kiln, "run", script):output()
    local use = [[
      local path = artifact:file().path
      assert(artifact:file().path == path)
      disk.write(path, "round")
      print(artifact.outcome, disk.read(artifact:file().path))]]
    assert.equal("bundled\tsound", box:run(request .. use, { env = { KILN_BUNDLE = "bundle" } }))
  end)

  it("is still seen after a load that failed", function()
    local artifact = kiln.build("c", { source = KERNEL.source, output = "object" })
    local rot = prepare_rot(artifact:path())
    box.failure(artifact.load, artifact)
    rot()
    assert.matches("sound", artifact:read())
  end)
end)

describe("the work of verifying", function()
  --- How many times a script opens an output, after it has opened /begin.
  local function opens(script)
    box:run(script)
    store.await_quiet(box.cache)
    box:run(script, { wrapper = { "strace", "-s999", "-o", "trace", "-e", "trace=openat" } })
    return select(2, disk.read(box:path "trace"):match("/begin.*"):gsub("/v1/objects/", ""))
  end

  it("is one hash for kiln.load, beside the dynamic loader's own open", function()
    assert.equal(2, opens 'io.open "/begin" kiln.load("c", { source = "int n;" })')
  end)

  it("is at most two hashes of each output, to take every path", function()
    local count = opens [[
      local files, names = {}, {}
      for i = 1, 100 do files["f" .. i], names[i] = "x", "f" .. i end
      local artifact = kiln.build("command", { files = files, steps = {}, outputs = names })
      io.open "/begin"
      for _, name in ipairs(names) do artifact:path(name) end]]
    assert.is_true(count >= 100 and count <= 200, tostring(count))
  end)
end)
