-- A package's C and C++ kernels. Each keeps all its symbols to itself but its `functions`, which
-- take the package's name and the kernel's, so any number may define the same ones.
local features = require "kiln.plugins.lib.cc.features"
local fields = require "kiln.plugins.package.fields"
local isas = require "kiln.plugins.lib.cc.isa"
local kiln = require "kiln"

local M = {}

---@class kiln.HostKernel: kiln.PackagedKernel
---@field probe kiln.Future
---@field object kiln.Artifact
---@field needs string the symbol of what it needs of the CPU
---@field exports { from: string, to: string, prototype: string }[]

--- Every CPU of this architecture runs it.
M.BASE_ISA = kiln.cpu.arch == "x86_64" and "x86-64" or "neon"
--- Symbols are renamed in machine code, and must then be exported.
M.FLAGS = { "-fno-lto", "-fvisibility=default" }

--- The fields that differ from the backend's options.
---@return table<string, string|false>
function M.fields()
  return { output = false, objects = false, functions = "table", isa = "string" }
end

---@param request table
---@param changes table
---@return table
local function with(request, changes)
  local copy = {}
  for _, each in ipairs { request, changes } do
    for field, value in pairs(each) do
      copy[field] = value
    end
  end
  -- The header's types are not the FFI's, and an object links nothing.
  copy.output, copy.functions, copy.libs, copy.lib_dirs = "object", nil, nil, nil
  return copy
end

---@param kernel kiln.HostKernel
---@return table[] builds
function M.submit(kernel)
  local request = kernel.request
  request.isa = request.isa and request.isa[1] or M.BASE_ISA
  local flags = { request.flags or {}, M.FLAGS }
  local future = kiln.submit(kernel.backend, with(request, { flags = flags }))
  local probe = with(request, { source = features.PROBE, flags = { flags, "-w" } })
  probe.file, probe.name = nil, "what a kernel needs"
  kernel.probe = kiln.submit(kernel.backend, probe)
  return { { target = request.isa, future = future } }
end

--- A declaration that means the same in C and C++, and can be nothing but a declaration.
---@param signature any
---@param name string
---@param symbol string
---@return string?
local function prototype(signature, name, symbol)
  local text = type(signature) == "string" and signature:gsub("%s+", " ") or ""
  local result, parameters = text:match "^ ?([%w_][%w_ *]*)(%b())[ ;]*$"
  if not result or parameters:find "[^%w_ *,.()%[%]]" then return nil end
  result = result:gsub("([ *])" .. name .. " ?$", "%1"):gsub("([%w_]) *$", "%1 ")
  parameters = parameters:gsub("^%( ?%)$", "(void)"):gsub("%f[%w_]restrict%f[^%w_]", "__restrict")
  return result .. symbol .. parameters .. ";"
end

---@param kernel kiln.HostKernel
---@param object kiln.Artifact
---@param request kiln.Request
---@return kiln.HostKernel
function M.describe(kernel, object, request)
  local functions = kernel.request.functions
  local stem = request.name .. "_" .. kernel.name:gsub("%W+", "_")
  kernel.object, kernel.exports = object, {}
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

--- The arguments of ld, which joins a kernel to its probe, and then of objcopy. The first also
--- dissolves the groups by which a later link would merge two kernels' inline functions.
---@param kernel kiln.HostKernel
---@return string[] ld
---@return string[] objcopy
function M.isolation(kernel)
  local ld, objcopy = { "-r", "-d", "--force-group-allocation" }, {}
  for _, each in ipairs { { from = features.SYMBOL, to = kernel.needs }, unpack(kernel.exports) } do
    ld[#ld + 1] = "--require-defined=" .. each.from
    objcopy[#objcopy + 1] = ("--redefine-sym=%s=%s"):format(each.from, each.to)
    objcopy[#objcopy + 1] = "--keep-global-symbol=" .. each.to
  end
  return ld, objcopy
end

--- The flags that the backend would give a kernel, but for those that only one compiler takes.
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
