-- The two kinds of generator, behind one interface.
local commands = require "kiln.plugins.halide.commands"
local flag_reader = require "kiln.plugins.lib.flags"
local installs = require "kiln.plugins.halide.installs"
local kiln = require "kiln"
local python = require "kiln.plugins.lib.python"
local sources = require "kiln.plugins.lib.source"
local stages = require "kiln.plugins.halide.stages"
local units = require "kiln.plugins.lib.cc.units"

local M = {}

--- Each function gives a plan of one step, with no outputs yet.
---@class kiln.HalideGenerator
---@field describe fun(target: string): table prints the target in full, the interface, the library
---@field runtime fun(target: string): table makes runtime.o
---@field generate fun(words: table): table given a command line for Halide's driver

local BASE_ISA = { x86_64 = "x86-64", aarch64 = "neon" }

--- clang's precompiled Halide.h is a fifth of the size of gcc's, and twice as quick to use.
---@param request kiln.Request
---@return string[]
local function cpp_compiler(request)
  local default = kiln.which "clang++" and "clang++" or "g++"
  local dialect = { compiler = default, compiler_variable = "CXX" } ---@type any
  return (units.compiler(dialect, request))
end

--- Whether `#include "Halide.h"` may find a file of the caller's first.
---@param request kiln.Request
---@param flags kiln.Flags
---@return boolean
local function has_own_header(request, flags)
  local folders = { unpack(flags.folders) }
  folders[#folders + 1] = request.file and request.file:match "^(.*)/"
  for _, folder in ipairs(folders) do
    if kiln.files.kind(folder .. "/Halide.h") then return true end
  end
  return false
end

--- The cpp backend precompiles only headers that are named in angle brackets. What follows the
--- start of a raw string may be no directive, so it is left alone.
---@param request kiln.Request
---@param flags kiln.Flags
---@param text string
---@return string? text unless the file must be compiled in its folder
local function cpp_source(request, flags, text)
  local stop = has_own_header(request, flags) and 0 or text:find('R"', 1, true) or #text
  local opening = ("\n" .. text:sub(1, stop)):gsub('(\n#%s*include%s*)"Halide%.h"', "%1<Halide.h>")
  text = opening:sub(2) .. text:sub(stop + 1)
  if not request.file then return sources.placed("generator.cpp", text) end
  local placed, folder = sources.of_file(request, text)
  return not folder and placed or nil
end

--- A generator runs once, briefly, so it is not optimised. Templates are instantiated within a
--- precompiled header only if none can be the caller's, as those would miss later overloads.
---@param request kiln.Request
---@param install kiln.HalideInstall
---@param compiler string[]
---@param stage table
---@param has_own_folders? boolean whether angle brackets may name the caller's headers
---@return kiln.Future
local function compile(request, install, compiler, stage, has_own_folders)
  local is_early = compiler[1]:find "clang[^/]*$" and not has_own_folders
  stage.compiler, stage.defaults, stage.isa = compiler, false, BASE_ISA[kiln.cpu.arch]
  stage.flags = {
    { "-std=c++17", "-I", install.headers },
    is_early and "-fpch-instantiate-templates" or {},
    stage.flags or {},
  }
  return stages.submit(request, "cpp", stage)
end

---@param request kiln.Request
---@param text string
---@return kiln.HalideGenerator
local function in_cpp(request, text)
  local flags = flag_reader.read(request.flags or {}, request.cwd)
  local source = cpp_source(request, flags, text)
  local compiler, params = cpp_compiler(request), commands.params(request)
  local has_own_folders = (flags.folders[1] or (request.include_dirs or {})[1]) ~= nil
  local install = installs.find(request)
  local library = compile(request, install, compiler, {
    name = request.name,
    source = source,
    file = not source and request.file or nil,
    -- Line tables let main.cpp say where a mistake was made.
    flags = { "-g1", flags.list },
    defines = request.defines,
    include_dirs = request.include_dirs,
  }, has_own_folders)
  local main = compile(request, install, compiler, {
    name = "Halide's generator main",
    source = stages.text "main.cpp",
    libs = { install.library },
    output = "executable",
  })
  local function plan(step, files)
    files.generate = main:wait():file()
    return { files = files, steps = { { "./generate", step } }, inputs = { install.library } }
  end
  return {
    describe = function(target)
      return plan({ "describe", target }, {})
    end,
    runtime = function(target)
      return plan({ "", "", "-r", "runtime", "-e", "object", "-o", ".", "target=" .. target }, {})
    end,
    generate = function(words)
      local step = { "./generator.so", request.generator or "", words, params }
      return plan(step, { ["generator.so"] = library:wait():file() })
    end,
  }
end

--- These plans declare no inputs, since what Python imports can only be seen by watching.
---@param request kiln.Request
---@param text string
---@return kiln.HalideGenerator
local function in_python(request, text)
  for _, option in ipairs { "flags", "defines", "include_dirs", "compiler" } do
    if request[option] then kiln.fail("usage", "halide: '%s' is for C++ generators", option) end
  end
  local worker = python.worker(stages.folder .. "halide_worker.py")
  local params = commands.params_as_json(request)
  local function plan(step, files)
    step.warm = true
    return { worker = worker, files = files, steps = { step }, env = python.variables() }
  end
  return {
    describe = function(target)
      return plan({ "describe", target }, {})
    end,
    runtime = function(target)
      return plan({ "runtime", target }, {})
    end,
    generate = function(words)
      local step = { "generate", request.file or "", request.generator or "", params, words }
      return plan(step, { ["generator.py"] = text })
    end,
  }
end

---@param request kiln.Request
---@param text string
---@return boolean
local function is_python(request, text)
  if request.language then return request.language == "python" end
  if request.file then return request.file:find "%.py$" ~= nil end
  text = "\n" .. text
  return (text:find "\nimport [%w_., ]-%f[%w_]halide" or text:find "\nfrom halide") ~= nil
end

--- Reads a request's source, and starts to build what it needs.
---@param request kiln.Request
---@return kiln.HalideGenerator
function M.of(request)
  local text = python.source(request, "halide")
  return (is_python(request, text) and in_python or in_cpp)(request, text)
end

return M
