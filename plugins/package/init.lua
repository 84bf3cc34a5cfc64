-- The `package` backend builds several kernels and their data ahead of time, into one library for
-- programs that have no kiln.
--
-- constants.lua lays out the data, and kernels.lua builds each kernel as a request of its own.
-- generate.lua then writes the package's header, tables and assembly. Finally library.lua plans a
-- shared or static library, or project.lua plans sources with a CMake project.
local cc = require "kiln.plugins.lib.cc"
local constants = require "kiln.plugins.package.constants"
local fields = require "kiln.plugins.package.fields"
local generate = require "kiln.plugins.package.generate"
local kernels = require "kiln.plugins.package.kernels"
local kiln = require "kiln"
local library = require "kiln.plugins.package.library"
local project = require "kiln.plugins.package.project"

--- All that goes into a package.
---@class kiln.Package
---@field name string
---@field request kiln.Request
---@field hosts kiln.HostKernel[]
---@field images kiln.PackagedImage[]
---@field origins kiln.PackagedOrigin[]
---@field constants kiln.PackagedConstant[]
---@field blobs table<"beside"|"mapped", kiln.PackagedBlob>
---@field metadata string[][] names and values

--- Gives the package's name, which must suit the start of a C identifier.
---@param request kiln.Request
---@return string
local function name_of(request)
  local name = request.name or kiln.fail("usage", "package needs the option 'name'")
  if not name:find "^%a[%w_]*$" or (name .. "_"):lower():find "^kiln_" then
    local rule = "a letter and then letters, digits and _, and not begin with kiln"
    kiln.fail("usage", "package: 'name' begins its C names, so it must be %s: not '%s'", rule, name)
  end
  return name
end

--- Turns a request's `metadata` into pairs of a name and a value, sorted by name.
---@param given table
---@return string[][]
local function metadata_of(given)
  local list = {}
  for i, name in ipairs(fields.names(given, "metadata")) do
    if type(given[name]) ~= "string" then
      kiln.fail(
        "usage",
        "package: metadata '%s' must be a string, not a %s",
        name,
        type(given[name])
      )
    end
    list[i] = { name, given[name] }
  end
  return list
end

---@param request kiln.Request
---@return kiln.Plan
local function plan(request)
  local contents = { name = name_of(request), request = request }
  contents.metadata = metadata_of(request.metadata)
  contents.constants, contents.blobs = constants.lay_out(request)
  contents.hosts, contents.images, contents.origins = kernels.build(request)
  local code = generate.all(contents)
  if request.output == "source" then return project.plan(contents, code) end
  return library.plan(contents, code)
end

return {
  name = "package",
  options = {
    kernels = { type = "table", default = {}, doc = "by name: requests, each with its backend" },
    constants = { type = "table", default = {}, doc = "by name: bytes or a file, and its place" },
    metadata = { type = "table", default = {}, doc = "strings by name" },
    declarations = { type = "text", default = "", doc = "C for the header, such as types" },
    output = { type = "string", default = "shared", choices = { "shared", "static", "source" } },
  },
  env = cc.env,
  plan = plan,
  examples = {
    good = {
      name = "example",
      kernels = {
        one = { backend = "c", source = "int f(void) { return 1; }", functions = { f = "int ()" } },
      },
      constants = { word = { bytes = "kiln", place = "beside" } },
    },
    bad = {
      name = "example",
      kernels = { one = { backend = "c", source = "int f = ;", functions = { f = "int ()" } } },
    },
  },
}
