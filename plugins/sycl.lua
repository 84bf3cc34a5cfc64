-- SYCL, with Intel's icpx. The result is host code, which runs its own kernels.
local cfamily = require "kiln.plugins.lib.cc"
local kiln = require "kiln"
local units = require "kiln.plugins.lib.cc.units"

local DIALECT = {
  name = "sycl",
  language = "c++",
  source = "kernel.cpp",
  compiler = "icpx",
  compiler_variable = "SYCLCXX",
  standard = { "-std=c++20", "-fp-model=precise" },
  required = { "-fsycl" },
  libraries = {},
  debian = "intel-oneapi-compiler-dpcpp-cpp",
}

--- icpx links its runtime from beside itself, but does not tell the loader where that is.
---@param request kiln.Request
---@return kiln.Request
local function with_runtime(request)
  local program = kiln.which(units.compiler(DIALECT, request)[1])
  local folder = program and program:gsub("[^/]*/[^/]*$", "lib")
  if not (folder and kiln.files.kind(folder .. "/libsycl.so")) then return request end
  local copy = {}
  for name, value in pairs(request) do
    copy[name] = value
  end
  copy.lib_dirs = { unpack(request.lib_dirs or {}) }
  table.insert(copy.lib_dirs, folder)
  return copy
end

local backend = cfamily.backend(DIALECT)
local plan = backend.plan

function backend.plan(request)
  return plan(with_runtime(request))
end

return backend
