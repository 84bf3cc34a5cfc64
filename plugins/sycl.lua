-- The `sycl` backend, which compiles SYCL with Intel's icpx. The result is a library of host code
-- that launches its own kernels, so the backend is the C++ one with other flags.
local cc = require "kiln.plugins.lib.cc"
local kiln = require "kiln"
local units = require "kiln.plugins.lib.cc.units"

local LANGUAGE = {
  name = "sycl",
  x_name = "c++",
  source = "kernel.cpp",
  compiler = "icpx",
  compiler_variable = "SYCLCXX",
  standard = { "-std=c++20", "-fp-model=precise" },
  required_flags = { "-fsycl" },
  libraries = {},
  debian_package = "intel-oneapi-compiler-dpcpp-cpp",
}

--- Copies a request, adding the folder of icpx's runtime to its `lib_dirs`. icpx links that runtime
--- from beside itself, but does not tell the dynamic loader where it is.
---@param request kiln.Request
---@return kiln.Request
local function with_runtime(request)
  local program = kiln.which(units.compiler(LANGUAGE, request)[1])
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

local backend = cc.backend(LANGUAGE)
local plan = backend.plan

function backend.plan(request)
  return plan(with_runtime(request))
end

return backend
