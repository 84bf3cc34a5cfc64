-- Tests recording bundles, serving where nothing can be built or written, and what is not served.
local bundles = require "support.bundles"
local disk = require "support.disk"
local dkjson = require "dkjson"
local hosts = require "support.hosts"
local process = require "support.process"
local seeds = require "support.seeds"

local box = require "support.sandbox"(before_each, after_each)

--- A script that prints the outcome and the value of `int f(void)`, which returns an expression.
local function kernel(expression, fields)
  return ([[
    local artifact = kiln.build("c", {
      source = '#include "value.h"\nint f(void) { return %s; }',
      include_dirs = { "include" }, functions = { f = "int (void)" }, %s
    })
    print(artifact.outcome, artifact:load().f()) ]]):format(expression, fields or "")
end

local function record(...)
  return bundles.record(box, ...):output()
end

local function serve(...)
  return bundles.serve(box, ...):output()
end

--- What a served script says when it fails.
local function error_of(...)
  local served = bundles.serve(box, ...)
  assert.equal(1, served.status, served.stdout)
  return served.stderr
end

local function assert_holds(text, part)
  assert(text:find(part, 1, true), ("'%s' is not in: %s"):format(part, text))
end

local function listing(name)
  return dkjson.decode(box:kiln("bundle", "list", name or "app.tar", "--json"):output())
end

before_each(function()
  box:write("build/include/value.h", "#define VALUE 1\n")
end)

describe("a recording", function()
  it("has the hits and compiles of every process, in a file that tar lists", function()
    box:run(kernel "VALUE", { cwd = box:path "build" })
    local other = box:write("other.lua", 'kiln = require "kiln" ' .. kernel "VALUE + 1")
    local script = kernel "VALUE"
      .. ("io.flush() os.execute(kiln.program .. ' run %s')"):format(other)
    assert.equal("cached\t1\ncompiled\t2", record(script))
    assert.equal("bundled\t1\nbundled\t2", serve(kernel "VALUE" .. kernel "VALUE + 1"))
    assert.equal(2, #listing())
    assert.matches("^format\n.*\nfiles/%x+/kernel%.so\n", process.run { "tar", "tf", "app.tar" })
    assert.equal("", process.run { "find", ".", "-name", "app.tar.*" })
  end)

  it("serves a C host", function()
    local source = box:write(
      "host-main.c",
      [[
      #include <kiln.h>
      #include <stdio.h>
      int main(void) {
        kiln_engine *engine = kiln_open(NULL, NULL);
        kiln_request *request = kiln_request_new("c");
        kiln_request_set(request, "source", "int f(void) { return 7; }");
        int (*f)(void) = (int (*)(void))kiln_symbol(kiln_submit(engine, request), "f", NULL);
        return !f || printf("%d", f()) < 0;
      }]]
    )
    local host = hosts.build(box:path "host", disk.kiln:match "^(.*)/bin/", source)
    assert.equal("7", bundles.round_trip(box, ("assert(os.execute '%s' == 0)"):format(host)))
  end)

  it("is not written if the command fails, and says what it had to leave out", function()
    record(kernel "VALUE")
    local before, failed = disk.read "app.tar", bundles.record(box, kernel "2" .. "os.exit(3)")
    assert.equal(1, failed.status)
    assert.equal(before, disk.read "app.tar")
    box:write("notes", "keep me")
    assert_holds(bundles.record(box, kernel "2", "notes").stderr, "notes is no bundle")
    assert.equal("keep me", disk.read "notes")
    local partial = bundles.record(box, kernel "2" .. [[
      kiln.backend { name = "odd", options = { hook = { type = "any" } }, plan = function()
        return { files = { out = "" }, steps = {}, outputs = { "out" } }
      end }
      kiln.build("odd", { hook = print })]])
    assert.equal(1, partial.status)
    assert_holds(
      partial.stderr,
      "not whole: a request to odd cannot be bundled: it holds a function"
    )
    assert.equal("bundled\t2", serve(kernel "2"))
  end)

  it("leaves out a request that gave two results", function()
    local edit = 'require("kiln.base.files").write("include/value.h", "#define VALUE 2") '
    local ran =
      bundles.record(box, kernel "VALUE" .. kernel "7" .. edit .. kernel "VALUE" .. kernel "7")
    assert.equal(1, ran.status)
    assert_holds(ran.stderr, "a request to c gave two results")
    assert_holds(error_of(kernel "VALUE"), "is not in the bundle")
    assert.equal("bundled\t7", serve(kernel "7", { KILN_CACHE = "false" }))
  end)

  it("holds no variable's value, source or credential", function()
    box:setenv("KILN_REMOTE_TOKEN", "hunter1")
    box:setenv("NIX_STORE", "hunter2")
    local request = kernel("VALUE /* hunter3 */", 'env = { WORD = "hunter4" }')
    record(request .. ("kiln.memo('m', function() %s return 1 end)"):format(request) .. [[
      local counted = { files = { a = "hunter5" }, steps = { { "wc", "a", stdout = "n" } }, outputs = { "n" } }
      kiln.backend { name = "count", plan = function() return kiln.submit("command", counted) end }
      kiln.wait { kiln.submit("count", {}), kiln.submit("command", counted) }
      kiln.submit("c", { source = "broken", env = { WORD = "hunter6" } }):try()]])
    assert.same({}, { disk.read("app.tar"):match "hunter%d" })
    assert.equal("bundled\t1", serve(request))
    assert_holds(error_of((request:gsub("hunter4", "other"))), "env differs")
  end)
end)

describe("a bundle", function()
  it(
    "matches a file by its name and content, and tells equal files apart by their folders",
    function()
      local script = [[
      for _, folder in ipairs { "a", "b" } do
        print(kiln.load("c", { file = folder .. "/k.c", functions = { f = "int (void)" } }).f())
      end]]
      for value, folder in ipairs { "a", "b" } do
        box:write("build/" .. folder .. "/beside.h", "#define VALUE " .. value)
        for _, machine in ipairs { "build/", "live/" } do
          box:write(
            machine .. folder .. "/k.c",
            '#include "beside.h"\nint f(void) { return VALUE; }'
          )
        end
      end
      assert.equal("1\n2", bundles.round_trip(box, script))
      box:write("live/a/k.c", '#include "beside.h"\nint f(void) { return 0; }')
      assert_holds(error_of(script), "file differs from line 2")
    end
  )

  it("takes a file from another folder only with the same headers beside it", function()
    local script =
      'print(kiln.load("c", { file = "%s/k.c", functions = { f = "int (void)" } }).f())'
    for _, folder in ipairs { "build/a", "live/a", "live/b" } do
      box:write(folder .. "/k.c", '#include "beside.h"\nint f(void) { return VALUE; }')
    end
    box:write("build/a/beside.h", "#define VALUE 1")
    assert.equal("1", bundles.round_trip(box, script:format "a"))
    assert_holds(error_of(script:format "b"), "live/b/beside.h is not as it was there")
    box:write("live/b/beside.h", "#define VALUE 2")
    assert_holds(error_of(script:format "b"), "live/b/beside.h is not as it was there")
    box:write("live/b/beside.h", "#define VALUE 1")
    assert.equal("1", serve(script:format "b"))
  end)

  it("does not take one folder of headers, or one value of a setting, for another", function()
    local greet = [[
      kiln.backend { name = "greeting", settings = { word = { type = "string", default = "hi" } },
        plan = function() return { files = { out = kiln.config.greeting.word }, steps = {}, outputs = { "out" } } end }
      kiln.build("greeting", {}) ]]
    record(kernel "VALUE" .. greet)
    local moved = kernel("VALUE"):gsub('"include"', '"other"')
    assert_holds(error_of(moved), "include_dirs is { ./other } here, and { ./include } there")
    assert_holds(error_of(greet, { KILN_GREETING_WORD = "yo" }), "word is yo here, and hi there")
  end)

  it("is passed over for an edited header", function()
    record(kernel "VALUE")
    assert.equal("bundled\t1", bundles.develop(box, kernel "VALUE"):output())
    assert.equal("bundled\t1", serve(kernel "VALUE", { KILN_COMPILE = "auto" }))
    box:write("build/include/value.h", "#define VALUE 5\n")
    local developed = bundles.develop(box, kernel "VALUE")
    assert.equal("compiled\t5", developed:output())
    assert_holds(developed.stderr, "include/value.h is not as it was")
    box:write("live/include/value.h", "#define VALUE 5\n")
    assert_holds(error_of(kernel "VALUE", { KILN_COMPILE = "auto" }), "value.h has changed")
    assert_holds(error_of(kernel "VALUE"), "value.h has changed")
  end)

  it("gives each library its own code, when descriptors are few and are used again", function()
    local printed = bundles.round_trip(
      box,
      [[
      local values = {}
      for i = 1, 4 do
        local source = "int f(void) { return " .. i .. "; }"
        values[i] = kiln.load("c", { source = source, flags = { "-Wl,-z,nodelete" },
          functions = { f = "int (void)" } }).f()
        collectgarbage() collectgarbage()
      end
      local limits = require "posix.sys.resource"
      limits.setrlimit(limits.RLIMIT_NOFILE, { rlim_cur = 64, rlim_max = 64 })
      for i = 1, 80 do assert(kiln.load("lua", { source = "return " .. i, values = {} }) == i) end
      print(unpack(values))]]
    )
    assert.equal("1\t2\t3\t4", printed)
  end)

  it("loads more libraries than there are descriptors, and each still has one state", function()
    local script = [[
      local limits, all = require "posix.sys.resource", {}
      local function counter(i, openmp) -- With false, it is another request for the same entry.
        return kiln.submit("c", { source = ("int f(void) { static int n = %d; return n++; }"):format(i),
          openmp = openmp, defaults = false, flags = { "-nostdlib" }, functions = { f = "int (void)" } })
      end
      for i = 1, 200 do all[i] = counter(i) end
      kiln.wait(all)
      local user = kiln.build("c", { source = "int f(void); int g(void) { return f(); }",
        libs = { all[200] }, functions = { g = "int (void)" } })
      local libraries = {}
      limits.setrlimit(limits.RLIMIT_NOFILE, { rlim_cur = 170, rlim_max = 170 })
      for i = 1, 200 do
        libraries[i] = all[i]:wait():load()
        assert(libraries[i].f() == i)
      end
      local late = all[199]:wait()
      assert(late:read() == require("kiln.base.files").read(late:path()))
      print(counter(1, false):wait():load().f(), counter(198, false):wait():load().f(),
        late:load().f(), user:load().g())
      local reduction = require("kiln.pickle.reducers").reduce(libraries[190])
      assert(require("kiln.base.files").read(reduction[2]) == all[190]:wait():read())
      kiln.close(libraries[197])
      print(all[197]:wait():load().f())]]
    local writable = { KILN_CACHE_DIR = box:path "live-cache" }
    assert.equal("2\t199\t200\t201\n197", bundles.round_trip(box, script, writable))
  end)

  it("takes no further copy to load again a library that cannot be unloaded", function()
    local script = [[
      local limits, calls = require "posix.sys.resource", nil
      local source = "static int calls; int f(void) { return ++calls; }"
      local request = { source = source, flags = { "-Wl,-z,nodelete" }, functions = { f = "int ()" } }
      kiln.build("c", request)
      limits.setrlimit(limits.RLIMIT_NOFILE, { rlim_cur = 32, rlim_max = 32 })
      for _ = 1, 50 do
        calls = kiln.load("c", request).f()
        collectgarbage()
        collectgarbage()
      end
      print(calls)]]
    record(script)
    assert.equal("50", serve(script))
  end)

  it("unpacks an entry once, however often it is used", function()
    local script = [[
      local paths = {}
      for _ = 1, 5 do
        paths[kiln.build("lua", { source = "return 1" }):file().path] = true
        collectgarbage()
        collectgarbage()
      end
      print(#kiln.util.sorted_keys(paths))]]
    local writable = { KILN_CACHE_DIR = box:path "live-cache" }
    assert.equal("1", bundles.round_trip(box, script, writable))
  end)

  it("says what to do when descriptors run out and nothing can be written", function()
    local script = [[
      local limits, all = require "posix.sys.resource", {}
      for i = 1, 40 do all[i] = kiln.build("lua", { source = "return " .. i }) end
      limits.setrlimit(limits.RLIMIT_NOFILE, { rlim_cur = 32, rlim_max = 32 })
      local ok, failure = pcall(function()
        for i = 1, 40 do assert(io.open(all[i]:path())):close() end
      end)
      print(ok or failure.kind .. ": " .. failure.message)
      for i = 1, 39 do all[i] = nil end
      print(dofile(all[40]:path()))]]
    record(script)
    assert.matches("^limit: .*raise `ulimit %-n`.*\n40$", serve(script))
  end)

  it("gives code only to a CPU that can run it, and the best of those merged", function()
    local cpu = "kiln.cpu.features = { %s } "
    local old, new =
      cpu:format "sse2 = true", cpu:format "sse2 = true, avx_new = true, hypervisor = true"
    if jit.arch ~= "x64" then
      old, new = cpu:format "asimd = true", cpu:format "asimd = true, avx_new = true"
    end
    record(new .. kernel "VALUE", "new.tar")
    assert_holds(
      error_of(old .. kernel "VALUE", { KILN_BUNDLE = "../new.tar" }),
      "it needs avx_new"
    )
    box:write("build/include/value.h", "#define VALUE 2\n")
    record(old .. kernel "VALUE", "old.tar")
    assert.equal("bundled\t2", serve(new .. kernel "VALUE", { KILN_BUNDLE = "../old.tar" }))
    box:kiln("bundle", "merge", "app.tar", "new.tar", "old.tar", "old.tar"):output()
    assert.equal(2, #listing())
    assert.equal("bundled\t2", serve(old .. kernel "VALUE"))
    assert.equal("bundled\t1", serve(new:gsub(", hypervisor = true", "") .. kernel "VALUE"))
    assert_holds(error_of("kiln.cpu.arch = 'other' " .. new .. kernel "VALUE"), "this CPU is other")
  end)

  it("takes what code needs from its flags, be that more or less than the recorder had", function()
    if jit.arch ~= "x64" then return pending "needs x86-64" end
    box:write("build/wide", "-mavx512vnni")
    local v2 = "kiln.cpu.features = { pni = 1, ssse3 = 1, sse4_1 = 1, sse4_2 = 1, popcnt = 1 } "
    local object = 'kiln.build("c", { source = "int g;", isa = "x86-64", output = "object" })'
    local script = v2
      .. [[for _, request in ipairs {
      { flags = { "-march=x86-64-v3" } },
      { flags = { "@wide" } },
      { isa = "avx2", flags = { "-mtune=generic" } },
      { isa = "x86-64", compiler = { "gcc", "-mbmi" } },
      { compiler = "clang", flags = { "-mllvm", "-inline-threshold=9", "-msha" } },
      { flags = { "-march=x86-64-v2" } },
      { isa = "x86-64", objects = { OBJECT } },
    } do
      request.source = "int f;"
      local artifact, failure = kiln.submit("c", request):try()
      io.write(artifact and "runs" or failure.message:match "it needs (%S+),", " ")
    end]]
    script = script:gsub("OBJECT", object)
    record((script:gsub("popcnt = 1", "%0, avx_new = 1")))
    assert.equal("abm avx abm bmi1 avx_new runs runs ", serve(script))
    local newer = script:gsub("popcnt = 1", "%0, avx_new = 1, avx = 1, avx2 = 1")
    assert.equal("abm avx512_vnni abm bmi1 sha_ni runs runs ", serve(newer))
  end)

  it("lends its artifacts to what is built beside it", function()
    local parts = [[
      local object = kiln.build("c", { source = "int two(void) { return 2; }", output = "object" })
      local library = kiln.build("c", { source = "int ten(void) { return 10; }" }) ]]
    record(parts)
    local script = parts
      .. [[
      local source = "int two(void), ten(void); int f(void) { return two() + ten(); }"
      local whole = { source = source, objects = { object }, libs = { library }, functions = { f = "int (void)" } }
      print(object.outcome, library.outcome, kiln.load("c", whole).f())]]
    for _ = 1, 2 do
      assert.equal("bundled\tbundled\t12", bundles.develop(box, script):output())
    end
  end)

  it("is imported as ordinary entries, which an edit makes stale", function()
    local script = ([[
      print(select(2, kiln.memo("m", function() %s return 1 end)).outcome)
      print(require("support.tuning").run({ NAP = { 0 } }).outcome)]]):format(kernel "VALUE")
    record(script)
    box:setenv("KILN_CACHE_DIR", box:path "second")
    assert.matches(
      "^imported 2 of 2 entries, 1 memos and 1 winners",
      box:kiln("bundle", "import", "app.tar"):output()
    )
    local frozen = { cwd = box:path "build", env = { KILN_COMPILE = "never", KILN_TUNE = "never" } }
    assert.equal("cached\t1\nhit\nrecalled", box:run(kernel "VALUE" .. script, frozen))
    box:write("build/include/value.h", "#define VALUE 5\n")
    assert.equal("compiled\t5", box:run(kernel "VALUE", { cwd = box:path "build" }))
    assert.matches("^imported 1 of 2", box:kiln("bundle", "import", "app.tar"):output())
  end)
end)

describe("a miss", function()
  it("says what differs from the nearest request", function()
    record(kernel("VALUE", 'name = "one", defines = { N = 4 }') .. kernel "VALUE + 1")
    local said = error_of(kernel("VALUE", 'name = "one", defines = { N = 8 }'))
    assert_holds(said, "one is not in the bundle")
    assert_holds(
      said,
      "'one', is not the same:\n  defines is { N = 8 } here, and { N = 4 } there\n"
    )
    assert_holds(said, "not noted for the next bundle: nothing here can be written")
  end)

  it("is in the next bundle, with the file and the artifacts that it names", function()
    local script = [[
      local object = kiln.build("c", { source = "int g(void) { return 9; }", output = "object" })
      print(kiln.load("c", { file = "k.c", objects = { object }, include_dirs = { "include" },
        functions = { f = "int (void)" } }).f())]]
    record(script:match "^[^\n]*")
    box:write("live/k.c", '#include "value.h"\nint g(void); int f(void) { return g() + VALUE; }')
    local live = { KILN_CACHE_DIR = box:path "live-cache" }
    assert_holds(error_of(script, live), "It is noted")
    local function misses(...)
      return box:spawn({ disk.kiln, "bundle", "misses", ... }, { env = live }):output()
    end
    assert.matches("^miss +c kernel$", misses("-o", "missed.tar", "--clear"))
    assert.equal("", misses("-o", "missed.tar")) -- That keeps the earlier one.
    record("", "app.tar", "--misses", box:path "missed.tar")
    assert.equal("10", serve(script))
    error_of(kernel "VALUE + 2", { KILN_CACHE_DIR = box.cache })
    record ""
    assert.equal("bundled\t3", serve(kernel "VALUE + 2"))
  end)
end)

describe("an archive from outside", function()
  local archives = require "kiln.bundle.archives"
  local tar = require "kiln.bundle.tar"

  before_each(function()
    record(
      kernel "VALUE" .. 'kiln.memo("m", { n = 1 }, function() return 1, { n = { min = 1 } } end)'
    )
  end)

  local function assert_refused(part)
    local listed = box:kiln("bundle", "list", "app.tar")
    assert.equal(1, listed.status)
    assert_holds(listed.stderr, part)
    assert_holds(box:kiln("bundle", "import", "app.tar").stderr, part)
    assert_holds(error_of(kernel "VALUE"), part)
  end

  local function write_tar(members)
    tar.write(box:path "app.tar", require("kiln.base.plain").sorted_keys(members), function(name)
      return members[name]
    end)
  end

  it("is refused if it is damaged, cut short, too new, or has a name that leaves it", function()
    local whole = disk.read "app.tar"
    box:write("app.tar", (whole:gsub("\127ELF", "\127ELG")))
    assert_refused "kernel.so does not match its digest"
    box:write("app.tar", whole:sub(1, math.floor(whole:find "requests" / 512) * 512))
    assert_refused "members have been lost"
    box:write("app.tar", "junk")
    assert_refused "is damaged, or no bundle"
    write_tar { format = "kiln bundle 2\n", anything = "" }
    assert_refused "has format 2, and this kiln reads 1"
    write_tar { format = "kiln bundle 1\n", ["../escaped"] = "" }
    assert_refused "no member may be called '../escaped'"
  end)

  it("is refused if a size is absurd, or an output would leave its folder", function()
    local source = archives.open(box:path "app.tar")
    local request, spool = source:records("requests")[1], box:path "spool"
    request.entries[1].tree[1].path, request.members = "../escaped", {}
    local label = source.by_kind.requests[1]:match "[^/]*$"
    local name =
      archives.add(spool, "requests", label, require("kiln.bundle.records").encode(request))
    local core = require "kiln.base.core"
    write_tar {
      format = "kiln bundle 1\n" .. core.hex(core.hash(name)) .. "\n",
      [name] = disk.read(spool .. "/" .. name),
    }
    assert_refused "is malformed"
    process.run { "truncate", "-s", "8T", "huge" }
    process.run { "tar", "--sparse", "-cf", "app.tar", "huge" }
    assert_refused "huge claims 8796093022208 bytes"
  end)

  it("gives a clear error or its true content, whichever bytes are changed", function()
    local whole, source, refused = disk.read "app.tar", archives.open(box:path "app.tar"), 0
    seeds.start(1)
    local function mutated(bytes)
      local at = math.random(#bytes)
      return bytes:sub(1, at - 1)
        .. string.char(math.random(0, 255))
        .. bytes:sub(at + (math.random(8) == 1 and math.random(0, 600) or 1))
    end
    local members = assert(tar.list(assert(io.open "app.tar")))
    -- A header's checksum is mended, or it would stop nearly all.
    local function with_mutated_header()
      local at = members[math.random(#members)].offset - 512
      local head, sum =
        whole:sub(at + 1, at + 148) .. (" "):rep(8) .. whole:sub(at + 157, at + 512), 0
      local place = ({ math.random(100), math.random(125, 136), 157, math.random(346, 400) })[math.random(
        4
      )]
      local byte = math.random(2) == 1 and ("0127xgLKS/."):byte(math.random(11))
        or math.random(0, 255)
      head = head:sub(1, place - 1) .. string.char(byte) .. head:sub(place + 1)
      for i = 1, 512 do
        sum = sum + head:byte(i)
      end
      return whole:sub(1, at)
        .. head:sub(1, 148)
        .. ("%06o\0 "):format(sum)
        .. head:sub(157)
        .. whole:sub(at + 513)
    end
    for i = 1, 800 do
      local mutant = box:write("mutant.tar", i % 2 == 0 and mutated(whole) or with_mutated_header())
      local ok, result = pcall(function()
        local archive = archives.open(mutant)
        archive:verify()
        return archive
      end)
      if ok then assert.same(source:records "requests", result:records "requests") end
      if not ok then assert.matches("^the bundle .*mutant.tar ", result.message) end
      refused = refused + (ok and 0 or 1)
    end
    assert.is_true(refused > 100)
    local records, malformed = require "kiln.bundle.records", 0
    for _, kind in ipairs { "requests", "memos" } do
      for _ = 1, 2000 do
        local decoded = records.decode(kind, mutated(source:read(source.by_kind[kind][1])))
        malformed = malformed + (decoded and 0 or 1)
        assert(not decoded or type(decoded.recorded) == "number")
      end
    end
    assert.is_true(malformed > 100)
  end)
end)
