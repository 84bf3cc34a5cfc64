-- Ahead of time: several kernels, and their data, as one library for programs that have no kiln.
local cfamily = require "kiln.plugins.lib.cc"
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
  local whole = { name = name_of(request), request = request }
  whole.metadata = metadata_of(request.metadata)
  whole.constants, whole.blobs = constants.lay_out(request)
  whole.hosts, whole.images, whole.origins = kernels.build(request)
  local code = generate.all(whole)
  return (request.output == "source" and project or library).plan(whole, code)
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
  env = cfamily.env,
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
