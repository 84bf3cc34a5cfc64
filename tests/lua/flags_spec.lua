-- Flags are read with their operands, by all that acts on them.
local disk = require "support.disk"
local flag_reader = require "kiln.plugins.lib.flags"
local kiln = require "kiln"
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)

local F = { f = "int (void)" }

local function words_of(text)
  local words = {}
  for word in text:gmatch "%S+" do
    words[#words + 1] = word
  end
  return words
end

describe("reading flags", function()
  for given, expected in pairs {
    ["-I d -Id -isystem d --include-directory=d"] = "-I ~/d -I~/d -isystem ~/d --include-directory=~/d",
    ["-D d -l d -mllvm d --param d -z d"] = "-D d -l d -mllvm d --param d -z d",
    ["-D -I d"] = "-D -I ~/d",
    ["-Wl,-Bstatic -Wl,-Bsymbolic,-z,d"] = "-Wl,-Bstatic -Wl,-Bsymbolic,-z,d",
    ["-Wl,-rpath -Xlinker e:$ORIGIN"] = "-Wl,-rpath -Xlinker ~/e:$ORIGIN",
    ["-Wl,-soname,f.h,-T,f.h"] = "-Wl,-soname,f.h,-T,~/f.h",
    ["-Wl,@response"] = "-Wl,-L,~/e",
    ["-Wp,-D,d,-I,e -Wa,-I,e"] = "-Wp,-D,d,-I,~/e -Wa,-I,~/e",
    ["-Xclang -I -Xclang e"] = "-Xclang -I -Xclang ~/e",
    ["-include f.h -includeabsent.h -MMD -MT -MMD"] = "-include ~/f.h -includeabsent.h -MD -MT -MMD",
    ["-fplugin=d -fvisibility=d -I"] = "-fplugin=~/d -fvisibility=d -I",
    ["-fsanitize-ignorelist=d"] = "-fsanitize-ignorelist=~/d",
  } do
    it("anchors only the paths in " .. given, function()
      disk.make_folder(box:path "d")
      box:write("f.h", "")
      box:write("response", "-L e")
      local list = table.concat(flag_reader.read(words_of(given), box.folder).list, " ")
      assert.equal(expected, (list:gsub(box.folder:gsub("%p", "%%%0"), "~")))
    end)
  end

  it("keeps a path whole though its folder has a comma", function()
    assert.same(
      { "-Xlinker", "-L", "-Xlinker", "/a,b/c", "-Wl,-O1" },
      flag_reader.read({ "-Wl,-L,c", "-Wl,-O1" }, "/a,b").list
    )
  end)
end)

describe("an operand is not taken for", function()
  it("-x", function()
    local request = { source = "int f(void) { return 1; }", functions = F }
    request.flags = { "-Xlinker", "-x" }
    assert.equal(1, kiln.load("c", request).f())
    request.flags = { "--language", "c++" }
    assert.matches("-x has no effect", box.failure(kiln.build, "c", request).message, 1, true)
  end)

  it("a sanitizer, and one is seen wherever it is asked for", function()
    local request = { source = "int f(void) { return 1; }", functions = F }
    request.flags = { "-DA=-fsanitize=address", "-fsanitize=thread", "-fno-sanitize=all" }
    assert.equal(1, kiln.load("c", request).f())
    box:write("more", "-fsanitize=address")
    request.flags = { "@more" }
    assert.matches("LD_PRELOAD", box.failure(kiln.load, "c", request).message)
    request.flags, request.compiler = nil, { "gcc", "-fsanitize=address" }
    assert.matches("LD_PRELOAD", box.failure(kiln.load, "c", request).message)
  end)

  it("a library, so a precompiled header has the same folders", function()
    box:write("my.solver/lib.a/value.h", "#define VALUE 2\n")
    box:write("older/value.h", "#define VALUE 1\n")
    box:setenv("CPATH", box:path "older")
    for i = 1, 3 do
      local source = "#include <value.h>\nint f(void) { return VALUE; } // " .. i
      local request = { source = source, flags = { "-I", "my.solver/lib.a" }, functions = F }
      assert.equal(2, kiln.load("c", request).f())
    end
  end)
end)

describe("the compiler's own flags", function()
  it("have their paths taken from the folder at submit", function()
    box:write("include/value.h", "#define VALUE 2\n")
    local source = "#include <value.h>\nint f(void) { return VALUE; }"
    local request = { source = source, compiler = { "gcc", "-Iinclude" }, functions = F }
    assert.equal(2, kiln.load("c", request).f())
  end)

  it("leave no scratch path in debug information", function()
    box:setenv("KILN_KEEP_SOURCES", "false")
    local artifact = kiln.build("c", { source = "int n;", compiler = { "gcc", "-g" } })
    assert.is_nil(disk.read(artifact:path()):find(box.cache, 1, true))
  end)
end)

it("the CPU is keyed under a named ISA if something may add -march=native", function()
  process.run { "chmod", "+x", box:write("cc", '#!/bin/sh\nexec gcc "$@" -mtune=native\n') }
  box:write("native", "-mtune=native")
  local signature = kiln.cpu.signature
  finally(function()
    kiln.cpu.signature = signature
  end)
  for request, is_keyed in pairs {
    [{ compiler = "./cc" }] = true,
    [{ compiler = { "sh", "./cc" } }] = true,
    [{ flags = { "@native" } }] = true,
    [{ flags = { "-Dnative", "-I", "-march=native" } }] = false,
  } do
    request.source, request.isa = "int n;", kiln.cpu.arch == "x86_64" and "x86-64" or "neon"
    kiln.cpu.signature = signature
    local key = kiln.build("c", request).key
    kiln.cpu.signature = "another"
    assert.equal(is_keyed, key ~= kiln.build("c", request).key)
  end
end)

it("a response file among a compiler's words is read as one among its flags is", function()
  local request = { source = "int f(void) { return V; }", functions = { f = "int (void)" } }
  request.compiler = { "gcc", "@own.rsp" }
  for value = 1, 2 do
    box:write("own.rsp", "-DV=" .. value)
    assert.equal(value, kiln.load("c", request).f())
  end
end)

describe("nvcc's flags", function()
  local nvcc = require "kiln.plugins.lib.flags.nvcc"
  local function parse(text)
    return nvcc.parse(require("kiln.plugins.lib.flags.syntax").split(text))
  end

  it("are read in each spelling, and the last counts", function()
    for _, text in ipairs { "-arch=sm_80", "-arch sm_90 -arch sm_80", "--gpu-architecture=sm_80" } do
      assert.equal("sm_80", nvcc.arch(parse(text)))
    end
    for text, expected in pairs {
      ["-rdc true"] = true,
      ["--relocatable-device-code=true"] = true,
      ["-rdc=false --device-c"] = true,
      ["-dc -rdc=false"] = false,
      ["'-DWORDS=a -rdc=true'"] = false,
    } do
      assert.equal(expected, nvcc.is_relocatable(parse(text)), text)
    end
    assert.equal(2, nvcc.count_host_compilers(parse "-ccbin g++ -w --compiler-bindir=/usr/bin"))
    assert.same({ "-w", "-rdc", "true" }, nvcc.without_phases(parse "-dc -w -dlink -rdc true"))
  end)

  it("say where intermediate files are kept", function()
    assert.is_nil(nvcc.kept_folder(parse "-keep-dir ."))
    assert.equal(".", nvcc.kept_folder(parse "--save-temps"))
    assert.equal("b", nvcc.kept_folder(parse "--keep-dir a -keep-dir=b"))
  end)
end)
