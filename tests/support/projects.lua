-- Two real projects from Debian's source packages, for the tests and benchmarks of kiln-cc. Each is
-- built in a folder apart from its sources, with a launcher in front of its compiler.
local toolchains = require "support.toolchains"

---@class support.Project
---@field name string
---@field configure fun(launcher?: string): string[] the command that sets up the current folder
---@field builder string the program that then builds it, which also takes `-jN` or `clean`
---@field test string[] the command that runs the project's own tests
---@field unrepeatable integer how many commands of `configure` can never hit
---@field passed string what that prints if they all pass

---@type support.Project
local pugixml = {
  name = "pugixml",
  configure = function(launcher)
    return {
      "cmake",
      "-GNinja",
      "-DCMAKE_BUILD_TYPE=Debug",
      "-DPUGIXML_BUILD_TESTS=ON",
      "-DCMAKE_CXX_COMPILER_LAUNCHER=" .. (launcher or ""),
      "-DCMAKE_CXX_LINKER_LAUNCHER=" .. (launcher or ""),
      toolchains.sources .. "/pugixml",
    }
  end,
  builder = "ninja",
  test = { "ctest" },
  unrepeatable = 0,
  passed = "100% tests passed",
}

---@type support.Project
local pcre2 = {
  name = "pcre2",
  configure = function(launcher)
    local compiler = launcher and launcher .. " gcc" or "gcc"
    return { toolchains.sources .. "/pcre2/configure", "CC=" .. compiler }
  end,
  builder = "make",
  test = { "make", "check" },
  -- config.guess preprocesses its standard input, and a file in a temporary folder.
  unrepeatable = 2,
  passed = "# PASS:  3\n",
}

return { pugixml, pcre2 }
