-- Gives each test a folder and a cache of its own, in this process and in those it starts.
local disk = require "support.disk"
local kiln = require "kiln"
local posix = require "support.posix"
local process = require "support.process"

local Sandbox = {}
Sandbox.__index = Sandbox

-- What a script given to `start` or `run` finds ready.
local PRELUDE = [[
kiln = require "kiln" disk = require "support.disk" process = require "support.process" ]]

function Sandbox:path(name)
  return self.folder .. "/" .. name
end

function Sandbox:write(name, text)
  return disk.write(self:path(name), text)
end

--- Sets a variable until the test ends; nil unsets it.
function Sandbox:setenv(name, value)
  if self.variables[name] == nil then self.variables[name] = os.getenv(name) or false end
  posix.stdlib.setenv(name, value and tostring(value) or nil)
end

--- Starts a program, which is killed if it outlives the test.
function Sandbox:spawn(argv, options)
  local child = process.start(argv, options)
  table.insert(self.children, child)
  return child
end

--- Starts Lua text in a new kiln. Options are those of process.start, `arguments`, and `wrapper`,
--- a command to run it under.
function Sandbox:start(script, options)
  options = options or {}
  self.scripts = self.scripts + 1
  local argv = { unpack(options.wrapper or {}) }
  local file = self:write(("scripts/%d.lua"):format(self.scripts), PRELUDE .. script)
  for _, word in ipairs { disk.kiln, "run", file, unpack(options.arguments or {}) } do
    argv[#argv + 1] = word
  end
  return self:spawn(argv, options)
end

--- Runs Lua text in a new kiln, and returns what it printed.
function Sandbox:run(script, options)
  return self:start(script, options):output()
end

--- Runs the kiln command, and returns the ended process.
function Sandbox:kiln(...)
  return self:spawn({ disk.kiln, ... }):wait()
end

--- The error that a call raises.
function Sandbox.failure(action, ...)
  local ok, failure = pcall(action, ...)
  assert(not ok, "expected an error")
  return failure
end

--- What an error's command runs: the command itself, or the script that it names.
function Sandbox.commands(failure)
  local script = failure.command:match "^sh '?(.-)'?$"
  return script and disk.read(script) or failure.command
end

function Sandbox:enter()
  self.folder, self.origin = disk.temporary_folder(), posix.unistd.getcwd()
  self.cache = self:path "cache"
  self.variables, self.children, self.warnings, self.scripts = {}, {}, {}, 0
  for name in pairs(posix.stdlib.getenv()) do
    local is_setting = name:find "^KILN_" and not name:find "^KILN_TEST"
    if is_setting or name == "CC" or name == "CXX" or name == "MAKEFLAGS" then self:setenv(name) end
  end
  self:setenv("KILN_CACHE_DIR", self.cache)
  self:setenv("XDG_CONFIG_HOME", self:path "config")
  self:setenv("KILN_IDLE", 1)
  self:setenv("no_proxy", "127.0.0.1,localhost")
  self.stop_listening = kiln.on("warning", function(warning)
    table.insert(self.warnings, warning.message)
  end)
  posix.unistd.chdir(self.folder)
end

function Sandbox:leave()
  for _, child in ipairs(self.children) do
    child:signal "KILL"
    child:wait()
  end
  for name, value in pairs(self.variables) do
    posix.stdlib.setenv(name, value or nil)
  end
  self.stop_listening()
  posix.unistd.chdir(self.origin)
  process.eventually(function() -- A runner may still be clearing up.
    return pcall(disk.remove, self.folder)
  end)
end

--- Use as `local box = require "support.sandbox"(before_each, after_each)`. Each test then runs in
--- box.folder, with box.cache as its cache; warnings go to box.warnings.
return function(before_each, after_each)
  local box = setmetatable({}, Sandbox)
  before_each(function()
    box:enter()
  end)
  after_each(function()
    box:leave()
  end)
  return box
end
