-- What commit 7f00832 stored still serves. tests/stored/make says how the fixtures were written.
local disk = require "support.disk"
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)

local FIXTURES = disk.root .. "/tests/stored/"
local PRINTED = [[
c	@	5
cpp	@	6
c options	@	7
cpp objects	@	8
command	@	ab
lua	@	9
preloaded	1	10
winner	recalled	11]]

--- Runs kiln with none of this machine's variables, some of which are in keys.
local function run(variables, ...)
  local argv = { "env", "-i", "PATH=/usr/bin:/bin", "KILN_COMPILE=never", "KILN_TUNE=never" }
  table.insert(argv, "KILN_CACHE_DIR=" .. box:path "stored/cache")
  for name, value in pairs(variables) do
    table.insert(argv, name .. "=" .. value)
  end
  for _, word in ipairs { disk.kiln, ... } do
    table.insert(argv, word)
  end
  return box:spawn(argv):wait()
end

local function use(variables)
  return run(variables, "run", FIXTURES .. "uses.lua", "stored/specialisations.json")
end

local function assert_all(outcome, variables)
  local used = use(variables)
  assert.equal(PRINTED:gsub("@", outcome), used:output())
  assert.equal("", used.stderr)
end

local function case(name, body)
  it(name, function()
    if jit.arch ~= "x64" then return pending "optional: the fixtures are for x86-64" end
    disk.make_folder(box:path "stored")
    process.run { "tar", "--no-same-owner", "-xzf", FIXTURES .. "stored.tar.gz", "-C", "stored" }
    body()
  end)
end

describe("what the first release stored:", function()
  case("a cache hits, and saved specialisations are preloaded from it", function()
    assert_all("cached", {})
    local script = box:write("get.lua", 'print(require("kiln").store.get "name")')
    assert.equal("value", run({}, "run", script):output())
    run({}, "cache", "verify"):output()
    assert_all("cached", {})
  end)

  case("a cache's facts still count", function()
    box:write("bin/gcc", "#!/bin/sh\n")
    local used = use { PATH = box:path "bin" .. ":/usr/bin:/bin" }
    assert.matches("is not in the cache.*gcc", used.stderr)
    assert.equal("", used.stdout)
  end)

  case("a folder remote serves an empty cache", function()
    local remote = "file://" .. box:path "stored/remote"
    assert_all("remote", { KILN_CACHE_DIR = box.cache, KILN_REMOTE = remote })
  end)

  case("a bundle is served, merged and imported", function()
    local bundle = box:path "stored/bundle.tar"
    assert_all("bundled", { KILN_CACHE_DIR = box.cache, KILN_BUNDLE = bundle })
    run({}, "bundle", "merge", "merged.tar", bundle, bundle):output()
    local imported = run({ KILN_CACHE_DIR = box.cache }, "bundle", "import", "merged.tar")
    assert.equal("imported 10 of 10 entries, 1 memos and 1 winners", imported:output())
    assert_all("cached", { KILN_CACHE_DIR = box.cache })
  end)

  case("a memo, whose function is unknown, is served only by a bundle", function()
    local text = 'print((require("kiln").memo("twelve", function() return "computed" end)))'
    local script, bundle = box:write("memo.lua", text), box:path "stored/bundle.tar"
    assert.equal(
      "12",
      run({ KILN_CACHE_DIR = box.cache, KILN_BUNDLE = bundle }, "run", script):output()
    )
    assert.equal("computed", run({}, "run", script):output())
  end)

  case("exported winners are imported and used", function()
    run({}, "tune", "clear"):output()
    assert.matches("copying", use({}).stderr)
    assert.equal("import: 1 winner", run({}, "tune", "import", "stored/winners.json"):output())
    assert_all("cached", {})
  end)

  case("a package runs, and kiln package updates its folder", function()
    local folder = box:path "stored/package"
    box:write(
      "main.c",
      [[#include "demo.h"
      #include <stdio.h>
      static const char *text(const char *name) { return demo_constant(name)->data; }
      int main(void) {
        const char *failure = demo_open(NULL);
        if (failure) return puts(failure), 1;
        printf("%d %s %s %s %s", demo_f(4), text("a"), text("b"), text("c"), demo_metadata("version"));
      }]]
    )
    process.run { "gcc", "main.c", "-I", folder, "-L", folder, "-ldemo", "-Wl,-rpath," .. folder }
    assert.equal("8 linked mapped beside 7", process.run { "./a.out" })
    local manifest = disk.read(FIXTURES .. "demo.lua"):gsub("2 %* x", "3 * x"):gsub("\\0", "!\\0")
    box:kiln("package", box:write("demo.lua", manifest), "-o", folder):output()
    assert.equal("12 linked! mapped! beside! 7", process.run { "./a.out" })
  end)
end)
