-- The warm worker for NVRTC and hipRTC, whose interfaces differ only in their prefix.
--
--   worker  PREFIX LIBRARY WARM-UP-SOURCE [OPTION...]
--   job     KIND SOURCE OUTPUT [--name=EXPRESSION | --depfile=FILE | OPTION]...
--
-- An option "--create-pch" makes the warm-up a precompiled header for the jobs. Only the worker
-- itself may make one: what a job read would be missing from the inputs of the next.
local clock = require "kiln.plugins.lib.gpu.clock"
local ffi = require "ffi"
local kiln = require "kiln"
local results = require "kiln.plugins.lib.results"

local prefix, path, warm_up = ...
local library = kiln.library(path)
local PCH, TRACE = kiln.files.absolute "prefix.pch", "trace"

---@param name string
---@param parameters string
---@return any
local function bind(name, parameters)
  return ffi.cast("int (*)(" .. parameters .. ")", kiln.address(library, prefix .. name))
end

---@param words string[]
---@return ffi.cdata*
local function c_strings(words)
  return ffi.new("const char *[?]", #words + 1, words)
end

--- Fetches one of a program's results, as all are: its size, and then its bytes.
---@param program ffi.cdata*
---@param what string
---@return string
local function fetch(program, what)
  local size = ffi.new "size_t[1]" ---@type any
  bind("Get" .. what .. "Size", "void *, size_t *")(program, size)
  local room = ffi.new("char[?]", size[0] + 1)
  if size[0] > 0 then bind("Get" .. what, "void *, char *")(program, room) end
  return ffi.string(room, size[0])
end

---@param source string
---@param name string
---@param expressions string[]
---@param options string[]
---@return ffi.cdata*? program nil if it failed
---@return string log
local function compile(source, name, expressions, options)
  local program = ffi.new "void *[1]" ---@type any
  local create = bind("CreateProgram", "void **, const char *, const char *, int, void *, void *")
  assert(create(program, source, name, 0, nil, nil) == 0, "cannot create a program")
  for _, expression in ipairs(expressions) do
    bind("AddNameExpression", "void *, const char *")(program[0], expression)
  end
  local status =
    bind("CompileProgram", "void *, int, const char **")(program[0], #options, c_strings(options))
  return status == 0 and program[0] or nil, (fetch(program[0], "ProgramLog"):gsub("%z+$", ""))
end

---@param program ffi.cdata*
---@param expressions string[]
local function write_names(program, expressions)
  local lines, lowered = {}, ffi.new "const char *[1]" ---@type string[], any
  for i, expression in ipairs(expressions) do
    bind("GetLoweredName", "void *, const char *, const char **")(program, expression, lowered)
    lines[i] = ("%s %s\n"):format(
      lowered[0] ~= nil and ffi.string(lowered[0]) or expression,
      expression
    )
  end
  results.write("names", table.concat(lines))
end

--- NVRTC writes no depfile, but its time trace names each header.
---@param name string
local function write_depfile(name)
  local headers = {}
  for _, event in ipairs(require("dkjson").decode(kiln.files.read(TRACE .. ".json")).traceEvents) do
    local header = event.name == "Processing Header File" and event.args.detail
    if header and header:find "/" then table.insert(headers, header) end
  end
  results.write_depfile(name, headers)
end

local has_header = false

--- Compiles a job's source, and forbids keeping what depends on the clock.
---@param name string
---@param expressions string[]
---@param options string[]
---@return ffi.cdata*? program
---@return string log
local function compile_file(name, expressions, options)
  local source = kiln.files.read(name)
  if prefix == "hiprtc" then
    return clock.compile_with_clang(source, function(text)
      return compile(text, name, expressions, options)
    end)
  end
  return clock.compile_with_nvrtc(options, function(all)
    return compile(source, name, expressions, all)
  end)
end

---@param words string[]
---@return string[] expressions
---@return string[] options
---@return string? depfile
local function read_arguments(words)
  local expressions, options, depfile = {}, { has_header and "--use-pch=" .. PCH or nil }, nil
  for _, word in ipairs(words) do
    local field, value = word:match "^%-%-(%a+)=(.*)$"
    if field == "name" then
      expressions[#expressions + 1] = value
    elseif field == "depfile" then
      depfile, options[#options + 1] = value, "--fdevice-time-trace=" .. TRACE
    else
      options[#options + 1] = word
    end
  end
  return expressions, options, depfile
end

---@param kind string
---@param source string
---@param output string
---@return integer
local function job(kind, source, output, ...)
  local expressions, options, depfile = read_arguments { ... }
  local program, log = compile_file(source, expressions, options)
  io.stderr:write(log)
  local needs_nvcc = log:find "open source file"
    or log:find "unrecognized option"
    or log:find "%Whost%W"
  if not program and needs_nvcc and prefix == "nvrtc" then
    io.stderr:write 'NVRTC has no host headers, host code or host flags: try compiler = "nvcc"\n'
  end
  if not program then return 1 end
  local code = fetch(program, kind)
  assert(code ~= "", "these flags leave the compiler with no " .. kind .. " to give")
  results.write(output, kind == "PTX" and code:gsub("%z$", "") or code)
  write_names(program, expressions)
  if depfile then write_depfile(depfile) end
  return 0
end

local options = {}
for _, word in ipairs { select(4, ...) } do
  if word == "--once" then break end
  has_header = has_header or word == "--create-pch"
  options[#options + 1] = word == "--create-pch" and word .. "=" .. PCH or word
end
-- A header has the name of the jobs' source, for __BASE_FILE__.
local program, log =
  compile(warm_up, has_header and "kiln-staged-source.cu" or "kernel.cu", {}, options)
assert(not has_header or (program and kiln.files.kind(PCH)), log)
kiln.serve(job)
