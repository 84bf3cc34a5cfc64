-- Checks and builds a package's kernels. Each kernel is a request of its own to its backend, so all
-- build in parallel and each is cached separately. hosts.lua handles the kernels for the CPU, and
-- images.lua those for a GPU.
local fields = require "kiln.plugins.package.fields"
local flag_reader = require "kiln.plugins.lib.flags"
local hosts = require "kiln.plugins.package.hosts"
local images = require "kiln.plugins.package.images"
local kiln = require "kiln"

local M = {}

---@class kiln.PackagedKernel
---@field name string
---@field what string how errors name the kernel
---@field backend string
---@field request table
---@field launch? table
---@field builds { target: string, future: kiln.Future }[]

--- The cache entry that one build of a kernel came from.
---@class kiln.PackagedOrigin
---@field kernel string
---@field backend string
---@field key string
---@field target string

local KINDS = { c = hosts, cpp = hosts, cuda = images, rocm = images, triton = images }

--- Gives the fields that a kernel may have: its backend's options, without those that the package
--- decides.
---@param backend string
---@return table<string, string>
local function fields_of(backend)
  local types = { backend = "string", env = "any", timeout = "any", priority = "any" }
  for name in pairs(kiln.options(backend)) do
    types[name] = "any"
  end
  for name, kind in pairs(KINDS[backend].fields(backend)) do
    types[name] = kind or nil
  end
  return types
end

--- Makes a path, or a list of paths, absolute. The package's folder may not be the current one.
---@param value any
---@param cwd string?
---@return any
local function absolute(value, cwd)
  if type(value) == "string" then return kiln.files.absolute(value, cwd) end
  if type(value) ~= "table" then return value end
  local list = {}
  for i, item in pairs(value) do
    list[i] = absolute(item, cwd)
  end
  return list
end

--- Flattens nested lists, and leaves out `false` and `nil`.
---@param value any
---@param list? any[] the list to append to, which is returned
---@return any[]
local function flatten(value, list)
  list = list or {}
  if type(value) ~= "table" or kiln.util.is_object(value) then
    list[#list + 1] = value or nil
  else
    for i = 1, table.maxn(value) do
      flatten(value[i], list)
    end
  end
  return list
end

--- Turns a kernel's table into a request, with flat lists and absolute paths.
---@param given table
---@param what string how errors name the kernel
---@param cwd string? the package's folder
---@return table
local function request_of(given, what, cwd)
  local request = {}
  for field, value in pairs(given) do
    request[field] = value
  end
  for _, field in ipairs { "arch", "isa", "flags", "libs", "include_dirs", "lib_dirs" } do
    request[field] = request[field] and flatten(request[field])
    for _, item in ipairs(request[field] or {}) do
      if type(item) ~= "string" then
        kiln.fail("usage", "package: %s: '%s' holds strings, not a %s", what, field, type(item))
      end
    end
  end
  for _, field in ipairs { "file", "include_dirs", "lib_dirs" } do
    request[field] = absolute(request[field], cwd)
  end
  if type(request.compiler) == "string" and request.compiler:find "/" then
    request.compiler = absolute(request.compiler, cwd)
  end
  request.flags = request.flags and flag_reader.read(request.flags, cwd).list
  request.backend = nil
  request.launch = nil
  return request
end

--- Checks and describes one of a request's kernels.
---@param request kiln.Request
---@param name string
---@return kiln.PackagedKernel
local function read(request, name)
  local given = request.kernels[name]
  local what = ("the kernel '%s'"):format(name)
  local backend = type(given) == "table" and given.backend ---@type any
  if not backend then
    kiln.fail("usage", "package: %s needs a 'backend', as in { backend = \"c\", ... }", what)
  elseif not KINDS[backend] then
    local hint = kiln.suggest(backend, KINDS)
    kiln.fail("usage", "package: %s: the backend '%s' cannot be packaged; %s", what, backend, hint)
  end
  kiln.util.check_fields("package: " .. what, given, fields_of(backend))
  local kernel = { name = name, what = what, backend = backend, launch = given.launch }
  kernel.request = request_of(given, what, request.cwd)
  kernel.request.name = request.name .. "/" .. name
  if backend ~= "triton" and not next(given.functions or {}) then
    kiln.fail("usage", "package: %s needs 'functions', to say what a program may use", what)
  end
  return kernel
end

--- Takes the results of a pcall, and returns its value or raises its error with the kernel's name.
--- Among many kernels, "kernel.c:1" would not say which one failed.
---@param kernel kiln.PackagedKernel
---@param ok boolean
---@param result any
---@return any
local function unwrap(kernel, ok, result)
  if ok then return result end
  if type(result) == "table" and result.message and not result.message:find "^package: " then
    result.message = ("package: %s:\n%s"):format(kernel.what, result.message)
  end
  error(result, 0)
end

--- Builds all of a request's kernels, and waits for them.
---@param request kiln.Request
---@return kiln.HostKernel[]
---@return kiln.PackagedImage[]
---@return kiln.PackagedOrigin[]
function M.build(request)
  local all = {}
  for i, name in ipairs(fields.names(request.kernels, "kernels")) do
    all[i] = read(request, name)
  end
  for _, kernel in ipairs(all) do
    kernel.builds = unwrap(kernel, pcall(KINDS[kernel.backend].submit, kernel))
  end
  local found = { [hosts] = {}, [images] = {} }
  local origins = {}
  for _, kernel in ipairs(all) do
    local kind = KINDS[kernel.backend]
    for _, build in ipairs(kernel.builds) do
      local artifact = unwrap(kernel, pcall(build.future.wait, build.future))
      table.insert(found[kind], kind.describe(kernel, artifact, request))
      origins[#origins + 1] = {
        kernel = kernel.name,
        backend = kernel.backend,
        key = artifact.key,
        target = build.target,
      }
    end
  end
  return found[hosts], found[images], origins
end

return M
