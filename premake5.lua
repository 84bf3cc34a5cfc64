-- The build. Serves premake5, and the premake4 that Debian has; `./dev build` runs it.
local workspace = workspace or solution
local function when(name)
  if filter then
    filter(name and "configurations:" .. name or {})
  else
    configuration(name or {})
  end
end

-- What only the tests link may not be installed.
local function pkg_config(arguments)
  local pipe = assert(io.popen("pkg-config --silence-errors " .. arguments))
  local output = pipe:read("*l") or ""
  pipe:close()
  return { output }
end

-- premake4 puts linkoptions before the objects, where --as-needed would drop a library.
local function packages(names)
  buildoptions(pkg_config("--cflags " .. names))
  linkoptions(pkg_config("--libs-only-L " .. names))
  for name in pkg_config("--libs-only-l " .. names)[1]:gmatch "%-l(%S+)" do
    links { name }
  end
end

-- Each configuration is an install-shaped tree.
local TREES = { release = "build", sanitize = "build/sanitize", threads = "build/threads" }

local function target(name, what, folder, sources)
  project(name)
  kind(what)
  language "C"
  files(sources)
  for configuration_name, tree in pairs(TREES) do
    when(configuration_name)
    targetdir(tree .. "/" .. folder)
  end
  when()
end

local function c_target(...)
  target(...)
  buildoptions { "-std=c11", "-Wstrict-prototypes", "-Wmissing-prototypes" }
end

local function uses_core(names)
  links { "core", "m", "pthread" }
  packages(names)
end

workspace "kiln"
configurations { "release", "sanitize", "threads" }
location "build/make"
includedirs { "core", "core/include" }
defines { "_GNU_SOURCE" }
buildoptions { "-g -fPIC -fvisibility=hidden -ffunction-sections -Wall -Wextra -Wshadow" }
linkoptions { "-Wl,--as-needed,--gc-sections" }
when "release"
buildoptions { "-O2 -flto=auto -fno-plt" }
linkoptions { "-flto=auto" }
when "sanitize"
buildoptions { "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all" }
linkoptions { "-fsanitize=address,undefined" }
when "threads"
buildoptions { "-O1 -fsanitize=thread" }
linkoptions { "-fsanitize=thread" }
when()

c_target("core", "StaticLib", "make/lib", { "core/**.c" })
local exclude = removefiles or excludes
exclude { "core/lua/**", "core/python/**", "core/cli/*", "core/embed/**", "core/runner/main.c" }
buildoptions(pkg_config "--cflags libuv lmdb libxxhash")

-- The public library needs only the C library, and loads the interpreter for itself.
c_target("libkiln", "SharedLib", "lib", { "core/embed/*.c" })
targetname "kiln"
targetextension ".so.0"
linkoptions { "-Wl,-soname,libkiln.so.0" }
links { "core", "m", "pthread" }

c_target("interpreter", "SharedLib", "lib/kiln", { "core/lua/*.c", "core/embed/interpreter/*.c" })
targetprefix ""
linkoptions { "-Wl,-Bsymbolic" }
uses_core "lmdb luajit"

-- Takes Lua's symbols from whichever LuaJIT loads it.
c_target("lua-module", "SharedLib", "lib/kiln", { "core/lua/*.c" })
targetname "core"
targetprefix ""
buildoptions(pkg_config "--cflags luajit")
uses_core "lmdb"

-- A module for each client library, which only the courier loads.
for name, libraries in pairs {
  courier = "libzstd libcrypto lmdb",
  http = "libcurl",
  redis = "hiredis",
} do
  c_target(
    "remote-" .. name,
    "SharedLib",
    "lib/kiln/remote",
    { "core/lua/bind.c", "core/lua/" .. (name == "courier" and "remote" or name) .. "/*.c" }
  )
  targetname(name)
  targetprefix ""
  buildoptions(pkg_config "--cflags luajit")
  uses_core(libraries)
end

target("kiln-guard", "SharedLib", "lib/kiln", { "core/loader/catch.cpp" })
language "C++"
buildoptions { "-std=c++17 -g0 -fno-sanitize=all" }

-- Only `./dev python` builds it. It takes Python's symbols from whichever loads it, from 3.11 on.
target("python-calls", "SharedLib", "make/lib", { "core/python/native/*.c*" })
language "C++"
targetname "_calls.abi3"
targetprefix ""
defines { "Py_LIMITED_API=0x030b0000" }
buildoptions { ("-isystem '%s'"):format(os.getenv "PYTHON_INCLUDE" or ".") }

c_target("kiln-runner", "ConsoleApp", "libexec/kiln", { "core/runner/main.c" })
uses_core "libuv lmdb"

c_target("kiln-command", "ConsoleApp", "bin", { "core/cli/*.c" })
targetname "kiln"
packages "luajit"

c_target("core-tests", "ConsoleApp", "tests", { "tests/core/*.c" })
uses_core "libuv lmdb cmocka"
