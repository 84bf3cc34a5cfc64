-- Builds a package's C and C++ kernels. All of a kernel's symbols are made local except its
-- `functions`, which are renamed after the package and the kernel. So any number of kernels may
-- define the same names. images.lua has the same three functions (`fields`, `submit` and
-- `describe`) for GPU kernels.
local features = require "kiln.plugins.lib.cc.features"
local fields = require "kiln.plugins.package.fields"
local isas = require "kiln.plugins.lib.cc.isa"
local kiln = require "kiln"

local M = {}

---@class kiln.HostKernel: kiln.PackagedKernel
---@field probe kiln.Future an object that lists the CPU features which the kernel's flags allow
---@field object kiln.Artifact
---@field needs string the symbol of that list in the package
---@field exports { from: string, to: string, prototype: string }[]

--- The instruction set that every CPU of this architecture runs.
M.BASE_ISA = kiln.cpu.arch == "x86_64" and "x86-64" or "neon"
--- Flags for every kernel. Its symbols are renamed in machine code, and must then be visible.
M.FLAGS = { "-fno-lto", "-fvisibility=default" }

--- Gives the types of the fields that differ from the backend's options; false forbids a field.
---@return table<string, string|false>
function M.fields()
  return { output = false, objects = false, functions = "table", isa = "string" }
end

--- Copies a kernel's request with some changes, as a request for an object file.
---@param request table
---@param changes table
---@return table
local function object_request(request, changes)
  local copy = {}
  for _, each in ipairs { request, changes } do
    for field, value in pairs(each) do
      copy[field] = value
    end
  end
  copy.output = "object"
  copy.functions = nil -- The signatures may use the header's types, which the FFI does not know.
  copy.libs = nil
  copy.lib_dirs = nil
  return copy
end

--- Starts building a kernel and its probe.
---@param kernel kiln.HostKernel
---@return table[] builds
function M.submit(kernel)
  local request = kernel.request
  request.isa = request.isa and request.isa[1] or M.BASE_ISA
  local flags = { request.flags or {}, M.FLAGS }
  local future = kiln.submit(kernel.backend, object_request(request, { flags = flags }))
  local probe = object_request(request, { source = features.PROBE, flags = { flags, "-w" } })
  probe.file = nil
  probe.name = "what a kernel needs"
  kernel.probe = kiln.submit(kernel.backend, probe)
  return { { target = request.isa, future = future } }
end

--- Writes a function's declaration so that it means the same in C and C++. Returns nil for a
--- signature that could be anything but a declaration.
---@param signature any
---@param name string the function's name in the kernel
---@param symbol string its name in the package
---@return string?
local function prototype(signature, name, symbol)
  if type(signature) ~= "string" then return nil end
  local parts = kiln.util.signatures.split((signature:gsub("%s+", " ")), name)
  local result = parts and parts.result:match "^ ?([%w_][%w_ *]*)$"
  if not (parts and result) or parts.list:find "[^%w_ *,.()%[%]]" then return nil end
  result = result:gsub("([%w_]) *$", "%1 ")
  local list = parts.list:gsub("^%( ?%)$", "(void)"):gsub("%f[%w_]restrict%f[^%w_]", "__restrict")
  return result .. symbol .. list .. ";"
end

--- Completes a built kernel with its object, and the names and prototypes that it exports.
---@param kernel kiln.HostKernel
---@param object kiln.Artifact
---@param request kiln.Request the package's request
---@return kiln.HostKernel
function M.describe(kernel, object, request)
  local functions = kernel.request.functions
  local stem = request.name .. "_" .. kernel.name:gsub("%W+", "_")
  kernel.object = object
  kernel.exports = {}
  for i, name in ipairs(fields.names(functions, "functions")) do
    local symbol = name == kernel.name and stem or stem .. "_" .. name
    local declared = name:find "^[%a_][%w_]*$" and prototype(functions[name], name, symbol)
    if not declared then
      local format = "package: %s: '%s' must be a C name, with a signature like \"int (float *)\""
      kiln.fail("usage", format, kernel.what, name)
    end
    kernel.exports[i] = {
      from = name,
      to = symbol,
      prototype = declared --[[@as string]],
    }
  end
  kernel.needs = "kiln_needs_of_" .. kernel.exports[1].to
  return kernel
end

--- Gives the arguments of the two tools that hide a kernel's symbols. ld joins the kernel to its
--- probe, and dissolves the section groups by which a later link would merge two kernels' inline
--- functions. objcopy then renames the exports, and makes every other symbol local.
---@param kernel kiln.HostKernel
---@return string[] ld
---@return string[] objcopy
function M.isolation(kernel)
  local ld = { "-r", "-d", "--force-group-allocation" }
  local objcopy = {}
  for _, each in ipairs { { from = features.SYMBOL, to = kernel.needs }, unpack(kernel.exports) } do
    ld[#ld + 1] = "--require-defined=" .. each.from
    objcopy[#objcopy + 1] = ("--redefine-sym=%s=%s"):format(each.from, each.to)
    objcopy[#objcopy + 1] = "--keep-global-symbol=" .. each.to
  end
  return ld, objcopy
end

--- Gives the flags that the backend would give a kernel, without those that only one compiler
--- takes.
---@param kernel kiln.HostKernel
---@return table nested lists
function M.portable_flags(kernel)
  local request = kernel.request
  return {
    request.defaults ~= false
      and { "-O3", "-ffp-contract=off", kernel.backend == "cpp" and "-std=c++20" },
    isas.flags(request.isa),
    request.openmp and "-fopenmp" or false,
  }
end

return M
