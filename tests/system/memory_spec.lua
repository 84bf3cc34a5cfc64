-- How many copies of a large source kiln's processes hold, and how such a source reaches its job.
local core = require "kiln.base.core"
local disk = require "support.disk"
local kiln = require "kiln"
local process = require "support.process"
local toolchains = require "support.toolchains"

local box = require "support.sandbox"(before_each, after_each)
local needing = toolchains.needing(it, pending)

local MB = 2 ^ 20
local SOURCE_BYTES = 12 * MB
local COPIES_MAX = 3.3 -- What is over 3 is for the noise in the peaks of several processes.

-- Prints the outcome, and the sum of the peak resident sizes of the host and kiln's processes below
-- it. A worker is left out, as it is the compiler.
local WEIGH = [[
local backend, way, path = ...
local request = ({
  c = { compiler = "./cc" },
  cpp = { compiler = "./cc" },
  cuda = { arch = "sm_80", include_dirs = { "include" } },
  command = { steps = { { "wc", "source", stdout = "size" } }, outputs = { "size" } },
})[backend]
local value = way == "file" and path or kiln.files.read(path)
request[way] = way == "files" and { source = value } or value
local outcome = kiln.build(backend, request).outcome
local function weigh(pid)
  local bytes = 1024 * disk.read(("/proc/%d/status"):format(pid)):match "VmHWM:%s*(%d+)"
  if disk.read(("/proc/%d/cmdline"):format(pid)):find "%zsupervise%z" then return bytes end
  for _, child in ipairs(process.children(pid)) do
    bytes = bytes + weigh(child)
  end
  return bytes
end
print(outcome, weigh(require("kiln.base.core").pid()))
]]

local COMPILER = [[#!/bin/sh
while [ $# -gt 1 ]; do [ "$1" = -o ] && echo > "$2"; shift; done; true
]]

--- Gives a source with a header to precompile, an include to rewrite and a continued line.
local function source(name, bytes, way)
  local own = way == "file" and '#include "own.h"\n' or ""
  local opening = ("/* %s */\n#include <shared.h>\n%s#define ONE \\\n1\n"):format(name, own)
  return opening .. "/*" .. (("x"):rep(1023) .. "\n"):rep(bytes / 1024) .. "*/\n"
end

--- Weighs a miss, a miss that shares the first one's header, and a hit.
local function weigh(backend, way, bytes)
  local folder = box:path(tostring(bytes))
  local env = { KILN_CACHE_DIR = folder .. "/cache", KILN_IDLE = "30" }
  local sizes = {}
  for i, name in ipairs { "first", "second", "second" } do
    local path = disk.write(("%s/%s.c"):format(folder, name), source(name .. bytes, bytes, way))
    disk.write(folder .. "/own.h", "")
    local printed = box:run(WEIGH, { arguments = { backend, way, path }, env = env })
    local outcome, size = printed:match "(%a+)\t(%d+)"
    assert.equal(i == 3 and "cached" or "compiled", outcome)
    sizes[i] = tonumber(size)
  end
  return sizes
end

local function check_copies(backend, way)
  core.make_executable(box:write("cc", COMPILER))
  box:write("include/shared.h", "")
  local small, large = weigh(backend, way, 0), weigh(backend, way, SOURCE_BYTES)
  for i = 1, #large do
    local copies = (large[i] - small[i]) / SOURCE_BYTES
    assert.is_true(copies > 0.9 and copies <= COPIES_MAX, ("run %d: %.2f"):format(i, copies))
  end
end

local function copying(text, first_step)
  local steps = { first_step or false, { "cp", "source", "copy" } }
  return { files = { source = text }, steps = steps, outputs = { "copy" } }
end

--- find's status is ignored, as it fails whenever a job removes a folder that it is walking.
local function spooled()
  return process.start({ "find", box.cache, "-name", "text-*" }):wait().stdout
end

describe("a large source", function()
  for _, case in ipairs { { "c", "file" }, { "cpp", "source" }, { "command", "files" } } do
    it(("is held at most three times by %s, as %s"):format(unpack(case)), function()
      check_copies(unpack(case))
    end)
  end

  needing "nvcc"("is held at most three times by cuda, as file", function()
    check_copies("cuda", "file")
  end)

  it("is held at most three times with a remote cache", function()
    disk.make_folder(box:path "remote")
    box:setenv("KILN_REMOTE", "file://" .. box:path "remote")
    check_copies("c", "source")
  end)

  it("has each include found, wherever its comments and continued lines fall", function()
    local includes = require "kiln.plugins.lib.source.includes"
    local code = ("int a = \\\n1;\n"):rep(30000)
    local hidden = "/*\n"
      .. code
      .. '#include "no.h"\n*/ auto r = R"('
      .. code
      .. '#include "no.h"\n)";\n'
    local shown = '#inc\\\nlude "a.h"\n'
    local text = (code .. shown .. hidden):rep(3) .. shown
    local folder = box:write("a.h", ""):match "^.*/"
    local directives = includes.scan(text)
    assert.same({ "a.h", "a.h", "a.h", "a.h" }, directives.headers)
    local staged = kiln.util.join((includes.make_absolute(text, directives, folder)))
    assert.is_true(staged == text:gsub('"a%.h"', { ['"a.h"'] = '"' .. folder .. 'a.h"' }))
  end)

  it("has the key that its whole encoding gives", function()
    local long = ("abc"):rep(5000)
    local value = { "a", { long, { 1, long .. "d" }, {} }, long, "z" }
    assert.equal(core.hash(core.encode { value, long }), core.digest(value, long))
  end)

  it("leaves no file behind when it is built or cancelled", function()
    local text = ("x"):rep(MB)
    assert.is_true(kiln.build("command", copying(text)):read() == text)
    assert.equal("", spooled())
    local future = kiln.submit("command", copying(text, { "sleep", 60 }))
    process.eventually(function()
      future:ready()
      return spooled() ~= ""
    end)
    future:cancel()
    assert.equal("", spooled())
  end)

  it("fails its build, and not its host, if it is past the limit on file size", function()
    local script = [[
      local files = { source = ("x"):rep(2 ^ 20) }
      local request = { files = files, steps = { { "true" } }, outputs = { "source" } }
      print(select(2, pcall(kiln.build, "command", request)))
    ]]
    local wrapper = { "sh", "-c", 'ulimit -f 1000; exec "$@"', "sh" }
    assert.matches("File too large", box:run(script, { wrapper = wrapper }))
  end)

  it("is built as it was submitted, if its file is deleted while it waits", function()
    box:setenv("KILN_JOBS", 1)
    local text = ("x"):rep(MB)
    local blocker = kiln.submit("command", copying("", { "sleep", 60 }))
    local future = kiln.submit("command", copying(text))
    process.eventually(function()
      future:ready()
      return spooled() ~= ""
    end)
    assert(os.remove(spooled():match "[^\n]+"))
    blocker:cancel()
    assert.is_true(future:wait():read() == text)
  end)
end)

describe("a batch of waiting requests", function()
  it("shares what its messages have in common", function()
    local script = [[
      local futures = {}
      local function submit(count)
        for _ = 1, count do
          local files = { script = ("# shared\n"):rep(2000), own = tostring(#futures) }
          local request = { files = files, steps = { { "sleep", 60 } }, outputs = { "own" } }
          table.insert(futures, kiln.submit("command", request))
        end
        futures[#futures]:ready()
        collectgarbage()
        collectgarbage()
        return collectgarbage "count"
      end
      local before = submit(10)
      print((submit(100) - before) / 100)
    ]]
    local kilobytes = tonumber(box:run(script))
    assert.is_true(kilobytes < 8, kilobytes)
  end)
end)

describe("kiln.util.join", function()
  it("joins strings and slices, and rejects a slice that is not within its string", function()
    assert.equal("abdef", kiln.util.join { "a", { "abc", 2, 2 }, { "x", 2 }, { "cdef", 2 } })
    for _, piece in ipairs { { "abc", 0 }, { "abc", 5 }, { "abc", 1, 4 }, { 1, 1 }, true } do
      assert.has_error(function()
        kiln.util.join { piece }
      end)
    end
  end)
end)
