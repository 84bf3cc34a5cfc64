-- Runs a spec's tests with each Triton. They share a cache, which then hashes Triton only once.
local disk = require "support.disk"
local process = require "support.process"
local toolchains = require "support.toolchains"

local VERSIONS = os.getenv "KILN_TEST_PYTHON" and { "triton" } or { "triton", "triton-3.6" }

--- Calls `define` with an `it` for each version, and its name. `busted` is the spec's globals.
return function(busted, box, define)
  local cache = disk.temporary_folder()
  busted.teardown(function()
    process.eventually(function() -- A runner may still be clearing up.
      return pcall(disk.remove, cache)
    end)
  end)
  for _, version in ipairs(VERSIONS) do
    busted.describe("with " .. version, function()
      busted.before_each(function()
        box:setenv("KILN_PYTHON", toolchains.python(version))
        box:setenv("KILN_CACHE_DIR", cache)
      end)
      define(toolchains.needing(busted.it, busted.pending)(version), version)
    end)
  end
end
