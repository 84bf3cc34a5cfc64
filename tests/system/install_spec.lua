-- Each way to install kiln, from a copy of the checkout that is gone when kiln is used.
local cc = require "support.cc"
local checkouts = require "support.checkout"
local disk = require "support.disk"
local kiln = require "kiln"
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)

local folder = disk.temporary_folder()
local prefix, rocks = folder .. "/moved here", folder .. "/rocks"
local ADD = [[print(require("kiln").load("c", { source = "int add(int a, int b) { return a + b; }",
  functions = { add = "int (int, int)" } }).add(1, 2))]]
local HOST = [[#include <kiln.h>
  #include <stdio.h>
  int main(void) {
    kiln_engine *engine = kiln_open(NULL, NULL);
    kiln_request *request = kiln_request_new("c");
    kiln_request_set(request, "source", "int three = 3;");
    printf("%d", *(int *)kiln_symbol(kiln_load(engine, request), "three", NULL));
    kiln_close(engine);
  }]]

setup(function()
  local checkout = checkouts.copy(folder .. "/checkout")
  process.run({ checkout .. "/dev", "install", "first place" }, { cwd = folder })
  assert(os.rename(folder .. "/first place", prefix))
  local make = { "luarocks", "--lua-version=5.1", "--tree", rocks, "make", "--deps-mode=none" }
  process.run(make, { cwd = checkout })
  disk.remove(checkout)
end)

teardown(function()
  disk.remove(folder)
end)

local function outcome_of_two(argv)
  return cc.outcome(box, function()
    process.run(argv)
    process.run(argv)
  end)
end

describe("an installed tree that has been moved", function()
  it("has a command that may be linked to", function()
    process.run { "ln", "-s", prefix .. "/bin/kiln", "kiln" }
    assert.equal("3", process.run { "./kiln", "run", box:write("add.lua", ADD) })
  end)

  it("has kiln-cc, which may be linked to under a compiler's name", function()
    process.run { "ln", "-s", prefix .. "/bin/kiln-cc", "cc" }
    box:write("three.c", "int three = 3;")
    assert.equal("miss, hit", outcome_of_two { "./cc", "-c", "three.c" })
  end)

  it("serves a C host through pkg-config", function()
    box:setenv("PKG_CONFIG_PATH", prefix .. "/lib/pkgconfig")
    assert.equal(kiln.version, process.run { "pkg-config", "--modversion", "kiln" })
    box:write("host.c", HOST)
    process.run { "sh", "-c", 'eval "cc host.c -o host $(pkg-config --cflags --libs kiln)"' }
    assert.equal("3", process.run { "./host" })
  end)

  local function configure(languages, lines)
    local start = "cmake_minimum_required(VERSION 3.19)\nproject(host %s)\n"
    box:write("CMakeLists.txt", start:format(languages) .. lines)
    return process.run { "cmake", "-S", ".", "-B", "out", "-DCMAKE_PREFIX_PATH=" .. prefix }
  end

  it("serves a C++ host through CMake", function()
    box:write("host.cpp", HOST)
    local linked = "find_package(kiln 0.1 REQUIRED)\ntarget_link_libraries(host PRIVATE kiln::kiln)"
    configure("CXX", "add_executable(host host.cpp)\nfind_package(kiln)\n" .. linked)
    process.run { "cmake", "--build", "out" }
    assert.equal("3", process.run { "out/host" })
  end)

  it("tells CMake which versions it serves for", function()
    local now, lines = kiln.version, ""
    for _, wanted in ipairs { now .. " EXACT", "0...99", now .. ".1", "99", "0...<" .. now } do
      lines = lines .. ("find_package(kiln %s QUIET)\nunset(kiln_DIR CACHE)\n"):format(wanted)
      lines = lines .. "string(APPEND found ${kiln_FOUND})\n"
    end
    assert.matches("found 11000\n", configure("NONE", lines .. 'message(STATUS "found ${found}")'))
  end)

  it("has a man page with each command, option and setting", function()
    local argv = { "man", "--warnings", "-l", prefix .. "/share/man/man1/kiln.1" }
    local shown = box:spawn(argv, { env = { MANWIDTH = 100, LC_ALL = "C" } }):wait()
    assert.same({ 0, "" }, { shown.status, shown.stderr })
    for _, words in ipairs { "kiln cache prune", "--max-size", "KILN_CACHE_DIR", kiln.version } do
      assert.matches(words, shown.stdout, 1, true)
    end
  end)

  it("completes commands and options in bash", function()
    local script = [[source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
      read -r _ _ _ _ _ _ completer _ <<<"$(complete -p kiln)"; "$completer"; echo "${COMPREPLY[*]}"]]
    local function complete(...)
      local file = prefix .. "/share/bash-completion/completions/kiln"
      return process.run { "bash", "-c", script, file, "kiln", ... }
    end
    assert.equal("doctor", complete "do")
    assert.equal("stats show", complete("cache", "s"))
    assert.equal("--max-size --max-entries", complete("cache", "prune", "--m"))
  end)

  it("completes them in fish, and is found by zsh", function()
    box:setenv("HOME", box.folder)
    box:setenv("PATH", prefix .. "/bin:" .. os.getenv "PATH")
    local fish = "source $argv[1]; complete -C 'kiln cache pr'"
    local file = prefix .. "/share/fish/vendor_completions.d/kiln.fish"
    assert.matches("^prune\tEvict", process.run { "fish", "--no-config", "-c", fish, file })
    local zsh =
      "fpath+=$0; autoload compinit; compinit -uD; autoload +X _kiln && echo $_comps[kiln]"
    assert.equal("_kiln", process.run { "zsh", "-fc", zsh, prefix .. "/share/zsh/site-functions" })
  end)
end)

describe("the rock", function()
  it("gives LuaJIT the module", function()
    local script = 'eval "$(luarocks --lua-version=5.1 --tree "$0" path)" && luajit -e "$1"'
    assert.equal(
      "3",
      process.run({ "sh", "-c", script, rocks, ADD }, { env = { LUA_PATH = false } })
    )
  end)

  it("has kiln-cc", function()
    box:write("three.c", "int three = 3;")
    assert.equal("miss, hit", outcome_of_two { rocks .. "/bin/kiln-cc", "cc", "-c", "three.c" })
  end)

  it("has the command, which finds the rocks beside it", function()
    disk.write(rocks .. "/share/lua/5.1/neighbour.lua", ADD)
    local script = box:write("script.lua", 'require "neighbour"')
    assert.equal("3", process.run { rocks .. "/bin/kiln", "run", script })
    assert.equal("kiln " .. kiln.version, process.run { rocks .. "/bin/kiln", "--version" })
  end)
end)
