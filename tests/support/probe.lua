-- Small builds whose results show which inputs they saw, and ways to change those inputs.
local disk = require "support.disk"
local kiln = require "kiln"
local posix = require "support.posix"
local process = require "support.process"

local M = {}

--- A command under which steps really cannot be watched: a process has one tracer at most.
M.TRACED = { "strace", "-f", "-o", "/dev/null" }

kiln.backend {
  name = "script",
  options = {
    script = { type = "string", required = true },
    inputs = { type = "list" },
    depfile = { type = "string" },
  },
  plan = function(request)
    return {
      steps = { { "sh", "-c", request.script, stdout = "out", depfile = request.depfile } },
      outputs = { "out" },
      inputs = request.inputs,
    }
  end,
}

--- Submits a shell script, in which $BOX is the current folder.
function M.submit(script, request)
  request = request or {}
  request.script = ("BOX='%s'\n%s"):format(posix.unistd.getcwd(), script)
  return kiln.submit("script", request)
end

--- What a script's future printed and its outcome, as in "7 cached"; or the kind of its error.
function M.report(future)
  local artifact, failure = future:try()
  if not artifact then return failure.kind .. " error" end
  return disk.read(artifact:path()):gsub("%s+$", "") .. " " .. artifact.outcome
end

--- A function that builds a script and reports on it.
function M.script(script, request)
  return function()
    return M.report(M.submit(script, request))
  end
end

--- The same for a C kernel that returns VALUE, which `source` or the request must define.
function M.kernel(source, request)
  request = request or {}
  request.source = source .. "\nint value(void) { return VALUE; }\n"
  request.functions = { value = "int (void)" }
  return function()
    local artifact, failure = kiln.submit("c", request):try()
    if not artifact then return failure.kind .. " error" end
    local library = artifact:load()
    local value = library.value()
    kiln.close(library)
    return value .. " " .. artifact.outcome
  end
end

--- Lets files grow old enough to be known by their stamps, the path on which a mistake is stale.
function M.age()
  process.sleep(0.07)
end

function M.expect(expected, actual)
  if expected ~= actual then error(("expected %q, got %q"):format(expected, actual), 2) end
end

--- Checks that `build` gives and keeps `before`, and after `change` gives and keeps `after`.
function M.notices(build, before, change, after)
  M.age()
  M.expect(before .. " compiled", build())
  M.expect(before .. " cached", build())
  change()
  M.expect(after .. " compiled", build())
  M.expect(after .. " cached", build())
end

function M.define(path, value, name)
  return disk.write(path, ("#define %s %d\n"):format(name or "VALUE", value))
end

--- Rewrites a file in place, and puts its modification time back.
function M.edit_in_disguise(path, text)
  local time = process.run { "date", "-r", path, "+@%s.%N" } -- Older gVisor cannot run `stat`.
  disk.write(path, text)
  process.run { "touch", "-d", time, path }
end

function M.link(target, path)
  disk.make_folder(path:match "^(.*)/")
  os.remove(path)
  assert(posix.unistd.link(target, path, true))
end

--- Writes a program that runs another, with more arguments.
function M.wrapper(path, program, arguments)
  return disk.write(path, ('#!/bin/sh\nexec %s "$@" %s\n'):format(program, arguments or ""))
end

--- Builds a library from C text with the bare toolchain; it is static if its name ends in ".a".
function M.library(path, text, ...)
  local source = disk.write(path .. ".c", text)
  if path:find "%.a$" then
    process.run { "gcc", "-c", "-fPIC", source, "-o", path .. ".o" }
    os.remove(path)
    process.run { "ar", "rcD", path, path .. ".o" }
  else
    process.run { "gcc", "-shared", "-fPIC", source, "-o", path, ... }
  end
  return path
end

local Gate = {}
Gate.__index = Gate

--- A place where a step waits while the gate is shut; `command` is the shell text for it. Its files
--- are in the store, the one place where they do not become inputs themselves.
function M.gate(name)
  local path = ("%s/v1/gate-%s"):format(os.getenv "KILN_CACHE_DIR", name or "")
  local command = "while test -e '%s'; do : >> '%s-reached'; sleep 0.01; done"
  return setmetatable({ path = path, command = command:format(path, path) }, Gate)
end

function Gate:shut()
  kiln.store.get "anything, so that the store exists"
  os.remove(self.path .. "-reached")
  disk.write(self.path, "")
  return self
end

function Gate:open()
  os.remove(self.path)
end

function Gate:is_reached()
  return disk.exists(self.path .. "-reached")
end

--- Lets a future run up to the gate.
function Gate:await(future)
  process.eventually(function()
    assert(not future:ready(), "the build ended before its gate")
    return self:is_reached()
  end, "a step to reach its gate")
end

return M
