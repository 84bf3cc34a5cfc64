-- libkiln in hosts that are written in C and C++.
local disk = require "support.disk"
local hosts = require "support.hosts"
local process = require "support.process"
local stand_in = require "support.stand_in"
local toolchains = require "support.toolchains"

local needing = toolchains.needing(it, pending)
local box = require "support.sandbox"(before_each, after_each)

local folder = disk.temporary_folder()
teardown(function()
  disk.remove(folder)
end)

local function passes(argv, env)
  local ended = box:spawn(argv, { env = env }):wait()
  assert.same({ 0, "", "" }, { ended.status, ended.stdout, ended.stderr })
end

-- These are the scenarios that each sanitizer cannot run. ThreadSanitizer cannot follow a thread
-- that a fork of several has started, or one that is cancelled. ASan's allocator stays locked in a
-- child if another thread was allocating at the fork.
local BEYOND = {
  ["/threads"] = { "^forks", "^cancels", "^has_small" },
  ["/sanitize"] = { "^forks_while" },
}

for label, build in pairs {
  plainly = { "" },
  ["under ASan"] = { "/sanitize", "-fsanitize=address,undefined" },
  ["under ThreadSanitizer"] = { "/threads", "-fsanitize=thread" },
} do
  describe("a host, " .. label .. ",", function()
    local path, tree = folder .. "/host" .. build[1]:sub(2), disk.tree .. build[1]
    hosts.build(
      path,
      tree,
      "host.c",
      "interface.c",
      "guest.c",
      "adversity.c",
      "launches.c",
      build[2]
    )
    local command = build[1] == "/threads" and { "setarch", "-R", path } or { path }
    for name in process.run(command):gmatch "%S+" do
      local is_beyond = false
      for _, pattern in ipairs(BEYOND[build[1]] or {}) do
        is_beyond = is_beyond or name:find(pattern)
      end
      if not is_beyond then
        it(name:gsub("_", " "), function()
          local argv = { unpack(command) }
          argv[#argv + 1] = name
          -- LeakSanitizer does not look in Lua's memory, which only closing an engine lets go of.
          -- It crashes on the thread-local data of an OpenMP that was loaded late.
          local is_blind = name:find "^exits" or name:find "openmp"
          passes(argv, { LSAN_OPTIONS = is_blind and "detect_leaks=0" or nil })
          local pid = tonumber(disk.read(box:path "pid") or "")
          process.eventually(function()
            return not (pid and process.is_alive(pid))
          end, "the job of a host that has exited to end")
        end)
      end
    end
  end)
end

describe("a host that links", function()
  local function flags(package)
    return process.run { "pkg-config", "--cflags-only-I", package }:match "%S+"
  end
  local LUA, LUAJIT = '-DWITH_LUA="Lua 5.4"', '-DWITH_LUA="LuaJIT"'
  local has_uv_a = process.run({ "gcc", "-print-file-name=libuv_a.a" }):find "^/"
  local STATIC_LIBUV = has_uv_a and "-l:libuv_a.a" or "-l:libuv.a"

  for what, words in pairs {
    ["Lua 5.4"] = { LUA, flags "lua5.4", "-llua5.4" },
    ["Lua 5.4 in, and exports it"] = { LUA, flags "lua5.4", "-rdynamic", "-l:liblua5.4.a" },
    ["Lua 5.4 and jemalloc"] = {
      LUA,
      flags "lua5.4",
      "-llua5.4",
      "-Wl,--no-as-needed",
      "-l:libjemalloc.so.2",
    },
    ["LuaJIT"] = { LUAJIT, flags "luajit", "-lluajit-5.1" },
    ["LuaJIT in, and exports it"] = {
      LUAJIT,
      flags "luajit",
      "-no-pie",
      "-rdynamic",
      "-l:libluajit-5.1.a",
    },
    ["libuv in, and exports it"] = { "-no-pie", "-rdynamic", STATIC_LIBUV },
  } do
    it(what .. " is not disturbed", function()
      passes {
        hosts.build(box:path "host", disk.tree, "host.c", "rival.c", unpack(words)),
        "lives_beside_it",
      }
    end)
  end

  it("another Lua and a sanitizer gets an error", function()
    local words = { "host.c", "rival.c", LUA, flags "lua5.4", "-llua5.4", "-fsanitize=address" }
    local ended = box
      :spawn({ hosts.build(box:path "host", disk.tree, unpack(words)), "lives_beside_it" })
      :wait()
    assert.matches("exports another Lua, and its sanitizer forbids", ended.stderr)
  end)
end)

describe("a host reaches", function()
  local path = hosts.build(folder .. "/backends", disk.tree, "host.c", "backends.c")
  for name in process.run({ path }):gmatch "%S+" do
    local toolchain = name:match "^%l+"
    needing(toolchain)(name:gsub("_", " "), function()
      passes({ path, name }, { KILN_PYTHON = toolchains.python(toolchain) })
    end)
  end
end)

describe("a host with a GPU", function()
  for _, name in ipairs {
    "launches_in_the_context_of_its_thread",
    "launches_on_its_thread_after_a_build",
  } do
    needing "cuda"(name:gsub("_", " "), function()
      local driver = stand_in.build("cuda", box:path "driver.so")
      local path =
        hosts.build(box:path "host", disk.tree, "host.c", "gpu_launches.c", "-fPIC", driver)
      passes({ path, name }, { KILN_CUDA_DRIVER = driver })
    end)
  end
end)

describe("libkiln", function()
  local library = disk.tree .. "/lib/libkiln.so"

  it(
    "exports what kiln.h declares, under a versioned name, and needs only the C library",
    function()
      local declared, exported = {}, {}
      for name in disk.read(disk.tree .. "/include/kiln.h"):gmatch "\nKILN_API [^(]-([%w_]+)%(" do
        declared[name] = true
      end
      for name in process.run({ "nm", "-D", "--defined-only", library }):gmatch "(%S+)%f[\n%z]" do
        exported[name] = name:find "^kiln_" ~= nil
      end
      assert.same(declared, exported)
      local dynamic = process.run { "readelf", "-d", library }
      assert.matches("soname: %[libkiln%.so%.0%]", dynamic)
      assert.is_nil(dynamic:gsub("%[lib[cm]%.so", ""):gsub("%[ld%-", ""):find "Shared library: %[")
    end
  )

  it("can be loaded and unloaded by a C++ host, again and again", function()
    process.run {
      "cp",
      "-R",
      disk.tree .. "/lib",
      disk.tree .. "/libexec",
      disk.tree .. "/share",
      box.folder,
    }
    local strict = { "-Wall", "-Wextra", "-Wpedantic", "-Werror" }
    process.run {
      "g++",
      "-I",
      disk.tree .. "/include",
      hosts.folder .. "plugin.cpp",
      "-o",
      "host",
      unpack(strict),
    }
    assert.equal("7 7 7 0 0", process.run { "./host", "lib/libkiln.so.0" })
  end)

  it("lets a server go through kernels with flat memory and mappings", function()
    local report = process.run { hosts.build(box:path "server", disk.tree, "server.c"), 4000 }
    local mappings, memory, later_mappings, later_memory = report:match "(%d+) (%d+)\n(%d+) (%d+)"
    assert.near(tonumber(mappings), tonumber(later_mappings), 8)
    assert.near(tonumber(memory), tonumber(later_memory), 2048)
  end)
end)
