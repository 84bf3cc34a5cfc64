-- Runs a generator, whether it is in C++ or in Python. A C++ generator is compiled into a library,
-- which the program made from main.cpp loads. A Python generator runs in the warm worker
-- halide_worker.py. Both kinds have the same interface, so the rest of the backend sees no
-- difference.
local driver_arguments = require "kiln.plugins.halide.driver_arguments"
local flag_reader = require "kiln.plugins.lib.flags"
local installs = require "kiln.plugins.halide.installs"
local kiln = require "kiln"
local python = require "kiln.plugins.lib.python"
local sources = require "kiln.plugins.lib.source"
local stages = require "kiln.plugins.halide.stages"
local units = require "kiln.plugins.lib.cc.units"

local M = {}

--- Each function returns a plan of one step, to which the caller adds the outputs.
---@class kiln.HalideGenerator
---@field describe fun(target: string): table
---Its step prints three lines: the full target, "14" or "current", and the path of libHalide.
---@field runtime fun(target: string): table Its step writes runtime.o.
---@field generate fun(words: table): table Its step runs Halide's driver with these words.

-- A generator is compiled for any CPU, so that machines with different CPUs can share it.
local BASE_ISA = { x86_64 = "x86-64", aarch64 = "neon" }

--- clang is preferred, since its precompiled Halide.h is a fifth of the size of gcc's, and twice as
--- quick to use.
---@param request kiln.Request
---@return string[]
local function cpp_compiler(request)
  local default = kiln.which "clang++" and "clang++" or "g++"
  local dialect = { compiler = default, compiler_variable = "CXX" } ---@type any
  return (units.compiler(dialect, request))
end

--- Says whether `#include "Halide.h"` could find one of the caller's own files first.
---@param request kiln.Request
---@param flags kiln.Flags
---@return boolean
local function has_own_header(request, flags)
  local folders = { unpack(flags.folders) }
  if request.file then table.insert(folders, request.file:match "^(.*)/") end
  for _, folder in ipairs(folders) do
    if kiln.files.kind(folder .. "/Halide.h") then return true end
  end
  return false
end

--- Changes `#include "Halide.h"` to angle brackets, since the cpp backend precompiles only headers
--- that are included that way. Text after the start of a raw string may not be a directive, so it
--- is left alone.
---@param text string
---@return string
local function with_angle_brackets(text)
  local stop = text:find('R"', 1, true) or #text
  local opening = ("\n" .. text:sub(1, stop)):gsub('(\n#%s*include%s*)"Halide%.h"', "%1<Halide.h>")
  return opening:sub(2) .. text:sub(stop + 1)
end

--- Returns the source to hand to the cpp backend.
---@param request kiln.Request
---@param flags kiln.Flags
---@param text string
---@return string? source nil if the file must be compiled in its own folder
local function cpp_source(request, flags, text)
  if not has_own_header(request, flags) then text = with_angle_brackets(text) end
  if not request.file then return sources.placed("generator.cpp", text) end
  local placed, folder = sources.of_file(request, text)
  if folder then return nil end
  return placed
end

--- Submits C++ that includes Halide.h. A generator runs once and briefly, so it is not optimised.
--- clang can instantiate templates inside the precompiled header, which saves time. That is allowed
--- only if no header can be the caller's, because the caller's templates would miss later
--- overloads.
---@param request kiln.Request
---@param install kiln.HalideInstall
---@param compiler string[]
---@param stage table
---@param has_own_folders? boolean whether angle brackets may name the caller's headers
---@return kiln.Future
local function compile(request, install, compiler, stage, has_own_folders)
  local instantiates_early = compiler[1]:find "clang[^/]*$" and not has_own_folders
  stage.compiler = compiler
  stage.defaults = false
  stage.isa = BASE_ISA[kiln.cpu.arch]
  stage.flags = {
    { "-std=c++17", "-I", install.headers },
    instantiates_early and "-fpch-instantiate-templates" or {},
    stage.flags or {},
  }
  -- A generator's line tables are only for messages, and must not name a file in the cache.
  return kiln.config.patch({ keep_sources = false }, function()
    return stages.submit(request, "cpp", stage)
  end)
end

---@param request kiln.Request
---@param text string
---@return kiln.HalideGenerator
local function cpp_generator(request, text)
  local flags = flag_reader.read(request.flags or {}, request.cwd)
  local source = cpp_source(request, flags, text)
  local compiler = cpp_compiler(request)
  local params = driver_arguments.params(request)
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

--- These plans declare no inputs, since only tracing or the worker's report shows those.
---@param request kiln.Request
---@param text string
---@return kiln.HalideGenerator
local function python_generator(request, text)
  for _, option in ipairs { "flags", "defines", "include_dirs", "compiler" } do
    if request[option] then kiln.fail("usage", "halide: '%s' is for C++ generators", option) end
  end
  local worker = python.worker(stages.folder .. "halide_worker.py")
  local params = driver_arguments.params_as_json(request)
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
  if text:find "\nimport [%w_., ]-%f[%w_]halide" then return true end
  return text:find "\nfrom halide" ~= nil
end

--- Returns a request's generator. A C++ generator starts to compile at once.
---@param request kiln.Request
---@return kiln.HalideGenerator
function M.of(request)
  local text = python.source(request, "halide")
  if is_python(request, text) then return python_generator(request, text) end
  return cpp_generator(request, text)
end

return M
