-- kiln-cc gives another checkout a hit, and then exactly what the bare command would give there.
local cc = require "support.cc"
local disk = require "support.disk"
local seeds = require "support.seeds"
local toolchains = require "support.toolchains"

local needing = toolchains.needing(it, pending)
local box = require "support.sandbox"(before_each, after_each)

local FIRST, SECOND = "tree", "elsewhere/tree-with-a-longer-name"

local FILES = {
  ["include/a.h"] = '#include "b_with_a_long_name.h"\n#include "c.h"\nint plain(void);\n',
  ["include/b_with_a_long_name.h"] = "enum { B = 1 };\n",
  ["include/c.h"] = "enum { C = 2 };\n",
  ["src/plain.c"] = '#include "a.h"\n#include <stddef.h>\nint plain(void) { return B + C; }\n',
  ["src/main.c"] = '#include "a.h"\nint main(void) { return plain() - 3; }\n',
  ["src/warns.c"] = '#include "a.h"\nint f(void) { int unused; return B; }\n',
  ["src/names.c"] = '#include "a.h"\nconst char *name = __FILE__;\n',
  ["src/measures.c"] = '#include "a.h"\nint size = sizeof __FILE__;\n',
  ["include/system.h"] = ('#pragma GCC system_header\n#include "%sc.h"\n'):format(("./"):rep(99)),
  ["src/system.c"] = '#include "system.h"\n',
  ["src/asserts.c"] = "#include <assert.h>\nvoid f(int n) { assert(n); }\n",
  ["src/signature.cc"] = [[
template <class T> constexpr int measure(T) { return sizeof __PRETTY_FUNCTION__; }
constexpr int SIZE = measure([] {});
int size = SIZE;
]],
  ["src/Makefile"] = [[
VPATH = $(dir $(MAKEFILE_LIST))
CFLAGS = -MMD -MP -I$(VPATH)../include
main: main.o libplain.a ; $(CC) $^ -o $@
libplain.a: plain.o ; $(LAUNCHER) ar rcs $@ $^
]],
  ["CMakeLists.txt"] = [[
cmake_minimum_required(VERSION 3.13)
project(tree C)
add_executable(main src/main.c src/plain.c src/warns.c)
target_include_directories(main PRIVATE include)
target_compile_options(main PRIVATE -Wall -g -ffile-prefix-map=${CMAKE_SOURCE_DIR}=.)
]],
  ["meson.build"] = [[
project('tree', 'c', default_options: ['buildtype=release'])
executable('main', 'src/main.c', 'src/plain.c', include_directories: 'include')
]],
}

local function check_out(name)
  for path, text in pairs(FILES) do
    box:write(name .. "/" .. path, text)
  end
  disk.make_folder(box:path(name .. "/build"))
  return box:path(name)
end

--- Runs a command in a fresh checkout's build folder, and gives all that came of it. ROOT stands
--- for the checkout.
local function observe(name, command, launcher)
  disk.remove(box:path(name))
  local root = check_out(name)
  local argv = { launcher }
  for word in command:gmatch "%S+" do
    table.insert(argv, (word:gsub("ROOT", root)))
  end
  local ended = box:spawn(argv, { cwd = root .. "/build" }):wait()
  return { ended.status, ended.stdout, ended.stderr, cc.tree(root) }
end

--- Runs a command in two checkouts, and says how it was counted in the second.
local function compare(command, first, second)
  second = second or SECOND
  observe(first or FIRST, command, cc.program)
  disk.remove(box:path(first or FIRST))
  local bare = observe(second, command)
  assert.equal(0, bare[1], command .. "\n" .. bare[3])
  return cc.outcome(box, function()
    assert.same(bare, observe(second, command, cc.program), command)
  end)
end

describe("another checkout", function()
  for _, compiler in ipairs { "gcc", "clang" } do
    for flags, outcome in pairs {
      ["-I../include -c ../src/names.c"] = "hit",
      ["-IROOT/include -MD -c ROOT/src/plain.c -o ROOT/src/plain.o"] = "hit",
      ["-IROOT/include -Wall -fdiagnostics-color -c ROOT/src/warns.c"] = "hit",
      ["-IROOT/include -g -ffile-prefix-map=ROOT=. -c ROOT/src/measures.c"] = "hit",
      ["-ffile-prefix-map=ROOT=. -c ROOT/src/asserts.c"] = "hit",
      ["-I../include ../src/main.c ../src/plain.c"] = "hit",
      ["-IROOT/include -c ROOT/src/names.c"] = "miss",
      ["-IROOT/include -c ROOT/src/measures.c"] = "miss",
      ["-shared -nostdlib -Wl,-z,noexecstack,-b,binary,ROOT/include/c.h"] = "miss",
      ["-I../include -g -c ../src/plain.c"] = "miss",
      ["-I../include -g -gz -c ../src/plain.c"] = "miss",
      ["-I../include -g -flto -frandom-seed=1 -c ../src/plain.c"] = "miss",
      ["-I../include --coverage -frandom-seed=1 -c ../src/plain.c"] = "miss",
      ["-I../include -Wl,-rpath,ROOT/build ../src/main.c ../src/plain.c"] = "miss",
    } do
      it(("has a %s for %s %s"):format(outcome, compiler, flags), function()
        assert.equal(outcome, compare(compiler .. " " .. flags))
      end)
    end
  end

  it("misses if clang can name a lambda by its path", function()
    local command = "clang -std=c++17 -c ROOT/src/signature.cc"
    assert.equal("miss", compare(command))
    assert.equal("miss", compare(command .. " -ffile-prefix-map=ROOT=."))
  end)

  it("misses if gcc may shorten the name of a header to its real path", function()
    assert.equal("miss", compare "gcc -I../include -MD -c ../src/system.c")
    local long = ("long"):rep(60)
    assert.equal("miss", compare("gcc -I../include -MD -MP -c ../src/system.c", long, "short"))
  end)

  it("misses if a prefix map leaves part of its path", function()
    local command = "gcc -I../include -ffile-prefix-map=%s=. -c ROOT/src/names.c"
    assert.equal("miss", compare(command:format(box:path "t"), "ta", "tb"))
  end)

  it("misses if it differs, and follows its own edits after a hit", function()
    local command = "gcc -I../include -c ../src/plain.c"
    assert.equal("hit", compare(command))
    for _, root in ipairs { box:path(SECOND), check_out "third" } do
      disk.write(root .. "/include/c.h", ("enum { C = %d };\n"):format(#root))
      local outcome = cc.outcome(box, function()
        local argv = { "gcc", "-I../include", "-c", "../src/plain.c" }
        cc.run(box, argv, { cwd = root .. "/build" }):output()
      end)
      assert.equal("miss", outcome)
    end
  end)

  it("is not sought by reading a response file that is a pipe", function()
    local script = 'mkfifo flags; echo -I../include >flags & "$0" clang @flags -c ../src/plain.c'
    box:spawn({ "sh", "-c", script, cc.program }, { cwd = check_out(FIRST) .. "/build" }):output()
  end)

  it("is named by --explain", function()
    observe(FIRST, "gcc -I../include -c ../src/plain.c", cc.program)
    local ended = observe(SECOND, "--explain gcc -I../include -c ../src/plain.c", cc.program)
    assert.truthy(ended[2]:find("would hit, from the checkout " .. box:path(FIRST), 1, true))
    assert.is_nil(ended[4]["build/plain.o"])
  end)

  it("on another machine hits through a remote cache", function()
    local command = "gcc -IROOT/include -MD -c ROOT/src/plain.c"
    box:setenv("KILN_REMOTE", "file://" .. box:path "share")
    observe(FIRST, command, cc.program)
    box:kiln("cache", "flush"):output()
    disk.remove(box:path(FIRST))
    box:setenv("KILN_CACHE_DIR", box:path "other-machine")
    assert.same(observe(SECOND, command), observe(SECOND, command, cc.program))
    assert.equal(1, cc.stats(box).remote_hits)
  end)

  it("always gets what the bare compiler gives, for seeded commands", function()
    local function pick(...)
      return (select(math.random(select("#", ...)), ...))
    end
    seeds.start(0)
    local hits = 0
    for round = 1, 50 do
      local root = pick("ROOT", "ROOT", "..")
      local command = table.concat({
        pick("gcc", "clang"),
        pick("-I", "-I", "-isystem") .. pick(root, "ROOT") .. "/include",
        pick("", "-O2", "-Wall", "-fsanitize=undefined"),
        pick("", "", "", "-g", "-g -gz"),
        pick("", "", "-ffile-prefix-map=ROOT=.", "-fdebug-prefix-map=ROOT=/x"),
        pick("-MD", "-MMD -MP", "-MD -MF deps -MT ROOT/one -MT " .. ("t"):rep(math.random(40))),
        "-c " .. root .. "/src/" .. pick("plain", "plain", "warns", "names", "measures") .. ".c",
        pick("", "-o " .. root .. "/build/out.o"),
        "-DROUND=" .. round,
      }, " ")
      local first = ("a"):rep(math.random(30))
      local second = pick(first .. "-2", "deep/er/b", ("b"):rep(math.random(30)), "with space")
      if compare(command, first, second) == "hit" then hits = hits + 1 end
    end
    assert.is_true(hits >= 5)
  end)
end)

describe("a build in another checkout", function()
  --- Builds in two checkouts, and says how the second's commands were counted.
  local function build_twice(configure, build, program)
    local outcome
    for _, name in ipairs { FIRST, SECOND } do
      local options = { cwd = check_out(name), env = { LAUNCHER = cc.program } }
      box:spawn({ "sh", "-ec", configure }, options):output()
      outcome = cc.outcome(box, function()
        box:spawn({ "sh", "-ec", build .. "; " .. program }, options):output()
      end)
    end
    return outcome
  end

  it("hits with make, in the tree and beside it", function()
    local make = 'make CC="$LAUNCHER gcc" '
    assert.equal("hit, hit, hit, hit", build_twice("", make .. "-C src", "src/main"))
    box:spawn({ "sh", "-c", "rm -r tree elsewhere" }):output()
    local beside = make .. "-C build -f ../src/Makefile"
    assert.equal("hit, hit, hit, hit", build_twice("", beside, "build/main"))
  end)

  needing "build-hosts"("hits with CMake and ninja, whose dependencies are its own", function()
    local configure = [[cmake -G Ninja -B build -DCMAKE_C_COMPILER_LAUNCHER=$LAUNCHER \
      -DCMAKE_C_LINKER_LAUNCHER=$LAUNCHER]]
    assert.equal("hit, hit, hit, hit", build_twice(configure, "ninja -C build", "build/main"))
    local deps = box:spawn({ "ninja", "-C", SECOND .. "/build", "-t", "deps" }):output()
    assert.truthy(deps:find(box:path(SECOND .. "/include/c.h"), 1, true))
  end)

  needing "build-hosts"("hits with Meson", function()
    local meson = toolchains.python("build-hosts"):gsub("python$", "meson")
    local configure = ('CC="$LAUNCHER gcc" %s setup build'):format(meson)
    assert.matches("^hit, hit", build_twice(configure, "ninja -C build", "build/main"))
  end)
end)
