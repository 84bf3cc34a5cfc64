-- Describes kiln's libraries and programs. `premake5 gmake` (or premake4) turns this file into
-- makefiles in build/make, and writes a Makefile at the root that adds the rules of
-- core/dist/tree.mk. `make` then leaves a whole kiln in build/.
--
-- Debian has only premake4, so this file keeps to what both versions accept.
local workspace = workspace or solution

--- Applies the settings that follow to one configuration, or with no name to all.
local function when(name)
  if filter then
    filter(name and "configurations:" .. name or {})
  else
    configuration(name or {})
  end
end

--- A missing library is no error here, because a library that only the tests link may be absent.
local function pkg_config(arguments)
  local pipe = assert(io.popen("pkg-config --silence-errors " .. arguments))
  local output = pipe:read("*l") or ""
  pipe:close()
  return { output }
end

--- Compiles and links against pkg-config packages. The libraries go in `links`, because premake4
--- puts `linkoptions` before the objects, where --as-needed would drop them.
local function packages(names)
  buildoptions(pkg_config("--cflags " .. names))
  linkoptions(pkg_config("--libs-only-L " .. names))
  for name in pkg_config("--libs-only-l " .. names)[1]:gmatch "%-l(%S+)" do
    links { name }
  end
end

--- The compiler prints a library's bare name if it has no such file.
local function has_archive(name)
  local pipe = assert(io.popen(("cc -print-file-name=lib%s.a"):format(name)))
  local path = pipe:read "*l" or ""
  pipe:close()
  return path:find "^/" ~= nil
end

-- Each configuration builds into a folder that is laid out as an installation prefix.
local TREES = { release = "build", sanitize = "build/sanitize", threads = "build/threads" }

-- The projects that `make` builds by default. The others are built only on request.
local default_projects = {}
local ON_REQUEST = { ["python-calls"] = true, ["core-tests"] = true }

--- Starts a project.
---@param what string premake's kind of project
---@param folder string where its output goes, relative to the configuration's tree
local function target(name, what, folder, sources)
  if not ON_REQUEST[name] then table.insert(default_projects, name) end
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
exclude { "core/lua/**", "core/python/**", "core/cli/**", "core/embed/**", "core/runner/main.c" }
exclude { "core/dist/**" }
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

-- The Lua module takes Lua's symbols from whichever LuaJIT loads it.
c_target("lua-module", "SharedLib", "lib/kiln", { "core/lua/*.c" })
targetname "core"
targetprefix ""
buildoptions(pkg_config "--cflags luajit")
uses_core "lmdb"

-- Each client library has a module of its own, so that only the remote helper loads it.
for name, libraries in pairs {
  remote = "libzstd libcrypto lmdb",
  http = "libcurl",
  tls = "libssl libcrypto",
} do
  c_target(
    "remote-" .. name,
    "SharedLib",
    "lib/kiln/remote",
    { "core/lua/bind.c", "core/lua/" .. name .. "/*.c" }
  )
  targetname(name)
  targetprefix ""
  buildoptions(pkg_config "--cflags luajit")
  uses_core(libraries)
end

-- Only a process that opens a bundle loads this library, and so needs libarchive.
c_target("kiln-tar", "SharedLib", "lib/kiln", { "core/lua/tar/*.c" })
targetname "tar"
targetprefix ""
packages "libarchive"

target("kiln-guard", "SharedLib", "lib/kiln", { "core/loader/catch.cpp" })
language "C++"
buildoptions { "-std=c++17 -g0 -fno-sanitize=all" }
linkoptions { "-Wl,-z,nodelete" } -- Python calls it after the engine that loaded it has closed.

-- The Python extension takes Python's symbols from whichever Python loads it, from 3.11 on.
target("python-calls", "SharedLib", "make/lib", { "core/python/native/*.c" })
targetname "_calls.abi3"
targetprefix ""
defines { "Py_LIMITED_API=0x030b0000" }
buildoptions { "-fexceptions" } -- A kernel's exceptions pass through frames.c.
buildoptions { "-isystem '$(PYTHON_INCLUDE)'" } -- tree.mk sets the variable.
links { "core" }

c_target("kiln-runner", "ConsoleApp", "libexec/kiln", { "core/runner/main.c" })
uses_core "libuv lmdb"

c_target("kiln-command", "ConsoleApp", "bin", { "core/cli/*.c" })
targetname "kiln"
packages "luajit"

-- A build starts kiln-cc for every command, and loading shared libraries would be a third of a hit.
-- So it is linked statically where the system has the archives for that.
local CC = "core/cli/cc/"
c_target("kiln-cc", "ConsoleApp", "bin", { CC .. "main.c", CC .. "tree.c", CC .. "bare.c" })
uses_core "lmdb"
if has_archive "c" and has_archive "lmdb" then
  when "release"
  linkoptions { "-static-pie" }
  when()
end

local CC_LUA = { CC .. "lua_main.c", CC .. "native.c", CC .. "bare.c", "core/lua/*.c" }
c_target("kiln-cc-lua", "ConsoleApp", "libexec/kiln", CC_LUA)
uses_core "lmdb luajit"

c_target("core-tests", "ConsoleApp", "tests", { "tests/core/*.c" })
uses_core "libuv lmdb cmocka"

-- premake4 has no custom rules, so the steps that are not compilation are written in make.
local ROOT_MAKEFILE = [[
# Generated from premake5.lua.
PREMAKE := '%s' %s
PROJECTS := %s
include core/dist/tree.mk
]]

if _ACTION and _ACTION:find "^gmake" then
  local premake = _PREMAKE_COMMAND or "premake4"
  local makefile = assert(io.open("Makefile", "w"))
  makefile:write(ROOT_MAKEFILE:format(premake, _ACTION, table.concat(default_projects, " ")))
  makefile:close()
end
