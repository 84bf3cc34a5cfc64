-- The warm worker for NVRTC and hipRTC, whose interfaces differ only in their prefix. Loading and
-- starting these compilers is slow, so the worker compiles a warm-up source and then forks for its
-- jobs. A fork adds half to the time of a small kernel, so with NVRTC one fork may do many of them.
--
--   worker  PREFIX LIBRARY WARM-UP-SOURCE [OPTION...]
--   job     KIND SOURCE OUTPUT [--name=EXPRESSION | --depfile=FILE | OPTION]...
--
-- The option "--create-pch" makes the warm-up a precompiled header for the jobs. Only the worker
-- itself may make one: the headers that one job read would be missing from the next's dependencies.
local clock = require "kiln.plugins.lib.gpu.clock"
local ffi = require "ffi"
local kiln = require "kiln"
local results = require "kiln.plugins.lib.results"

local prefix, path, warm_up = ...
local library = kiln.library(path)
local PCH = kiln.files.absolute "prefix.pch"
local TRACE = "trace"
local JOBS_PER_FORK = 200 -- This bounds whatever NVRTC leaks.
local QUICK_SECONDS = 0.5 -- A slower job gains little from a warm fork, and leaves it large.
-- Other options may read files, or reach the tools inside NVRTC and stay in their global variables.
local PLAIN_OPTIONS = {
  "^%-[IDU].",
  "^%-arch=",
  "^%-std=",
  "^%-lineinfo$",
  "^%-%-use_fast_math$",
  "^%-%-no%-cache$",
  "^%-%-ptxas%-options=%-v$",
}

local bound = {} ---@type table<string, any> the functions and libraries that are in use

--- Gives one of the library's functions, all of which return a status.
---@param name string the function's name without the prefix
---@param parameters string
---@return any
local function bind(name, parameters)
  bound[name] = bound[name]
    or ffi.cast("int (*)(" .. parameters .. ")", kiln.address(library, prefix .. name))
  return bound[name]
end

---@param words string[]
---@return ffi.cdata*
local function c_strings(words)
  return ffi.new("const char *[?]", #words + 1, words)
end

--- Fetches one of a program's results. Each has a function for its size and another for its bytes.
---@param program ffi.cdata*
---@param what string such as "PTX" or "ProgramLog"
---@return string
local function fetch(program, what)
  local size = ffi.new "size_t[1]" ---@type any
  bind("Get" .. what .. "Size", "void *, size_t *")(program, size)
  local buffer = ffi.new("char[?]", size[0] + 1)
  if size[0] > 0 then bind("Get" .. what, "void *, char *")(program, buffer) end
  return ffi.string(buffer, size[0])
end

---@param source string
---@param name string the source's file name
---@param expressions string[] the kernels whose symbols are wanted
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

--- Writes the output `names`, with a line "SYMBOL EXPRESSION" for each kernel.
---@param program ffi.cdata*
---@param expressions string[]
local function write_names(program, expressions)
  local lowered = ffi.new "const char *[1]" ---@type any
  local lines = {}
  for i, expression in ipairs(expressions) do
    bind("GetLoweredName", "void *, const char *, const char **")(program, expression, lowered)
    local symbol = lowered[0] ~= nil and ffi.string(lowered[0]) or expression
    lines[i] = ("%s %s\n"):format(symbol, expression)
  end
  results.write("names", table.concat(lines))
end

--- Writes a depfile from NVRTC's time trace, which names each header. NVRTC cannot write one
--- itself.
---@param name string
local function write_depfile(name)
  local headers = {}
  local trace = assert(kiln.util.json.decode(kiln.files.read(TRACE .. ".json")))
  for _, event in ipairs(trace.traceEvents) do
    local header = event.name == "Processing Header File" and event.args.detail
    if header and header:find "/" then table.insert(headers, header) end
  end
  results.write_depfile(name, headers)
end

--- Tells whether all options are among NVRTC's plain ones.
---@param options string[]
---@return boolean
local function are_plain(options)
  for _, option in ipairs(options) do
    local is_known = false
    for _, pattern in ipairs(PLAIN_OPTIONS) do
      is_known = is_known or option:find(pattern) ~= nil
    end
    if not is_known then return false end
  end
  return prefix == "nvrtc"
end

--- Joins the texts that a compile with plain options begins with.
---@param source string
---@param expressions string[]
---@param options string[]
---@return string
local function whole_text(source, expressions, options)
  local texts = { source, table.concat(expressions, " ") }
  for _, option in ipairs(options) do
    texts[#texts + 1] = option:match "^%-D(.*)"
  end
  return table.concat(texts, " ")
end

local has_header = false -- whether the warm-up made a precompiled header

--- Compiles a job's source, and marks the result uncacheable if it depends on the clock.
---@param name string
---@param expressions string[]
---@param options string[]
---@param is_plain boolean what `are_plain` says of the options
---@return ffi.cdata*? program
---@return string log
local function compile_file(name, expressions, options, is_plain)
  local source = kiln.files.read(name)
  if prefix == "hiprtc" then
    return clock.compile_with_clang(source, function(text)
      return compile(text, name, expressions, options)
    end)
  end
  if is_plain and not clock.may_expand(whole_text(source, expressions, options)) then
    return compile(source, name, expressions, options)
  end
  return clock.compile_with_nvrtc(options, function(all)
    return compile(source, name, expressions, all)
  end)
end

--- Sorts a job's arguments after OUTPUT.
---@param words string[]
---@return string[] expressions
---@return string[] options
---@return string? depfile
local function read_arguments(words)
  local expressions = {}
  local options = { has_header and "--use-pch=" .. PCH or nil }
  local depfile
  for _, word in ipairs(words) do
    local field, value = word:match "^%-%-(%a+)=(.*)$"
    if field == "name" then
      expressions[#expressions + 1] = value
    elseif field == "depfile" then
      depfile = value
      options[#options + 1] = "--fdevice-time-trace=" .. TRACE
    else
      options[#options + 1] = word
    end
  end
  return expressions, options, depfile
end

--- Has glibc keep the memory that a compile frees, so that the next need not fault it in again.
local function keep_freed_memory()
  local M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, BYTES = -1, -3, 32 * 2 ^ 20
  ffi.cdef "int mallopt(int, int);"
  ffi.C.mallopt(M_TRIM_THRESHOLD, BYTES)
  ffi.C.mallopt(M_MMAP_THRESHOLD, BYTES)
end

--- Loads NVRTC's builtins from beside it. NVRTC opens them by name alone, which fails in a toolkit
--- whose folder the dynamic loader does not search, unless they are loaded already.
local function load_builtins()
  local version = ffi.new "int[2]" ---@type any
  bind("Version", "int *, int *")(version, version + 1)
  local file = ("%s/libnvrtc-builtins.so.%d.%d"):format(path:match "^(.*)/", version[0], version[1])
  if kiln.files.kind(file) then bound.builtins = ffi.load(file) end
end

--- Runs one job.
---@param kind string the result to fetch: "CUBIN", "PTX", "LTOIR" or "Code"
---@param source string
---@param output string
---@return integer status
---@return boolean? is_fit whether the fork may do another
local function job(kind, source, output, ...)
  local start = os.clock()
  local expressions, options, depfile = read_arguments { ... }
  local is_plain = are_plain(options)
  local program, log = compile_file(source, expressions, options, is_plain)
  io.stderr:write(log)
  if not program then return 1 end
  local code = fetch(program, kind)
  assert(code ~= "", "these flags leave the compiler with no " .. kind .. " to give")
  results.write(output, kind == "PTX" and code:gsub("%z$", "") or code)
  write_names(program, expressions)
  if depfile then write_depfile(depfile) end
  if os.clock() - start > QUICK_SECONDS or not is_plain then return 0 end
  bind("DestroyProgram", "void **")(ffi.new("void *[1]", program))
  return 0, true
end

if prefix == "nvrtc" then load_builtins() end
local options = {}
for _, word in ipairs { select(4, ...) } do
  if word == "--once" then break end -- A job's words follow, for kiln.serve.
  has_header = has_header or word == "--create-pch"
  options[#options + 1] = word == "--create-pch" and word .. "=" .. PCH or word
end
-- A precompiled header has the name of the jobs' source, for __BASE_FILE__.
local program, log =
  compile(warm_up, has_header and "kiln-staged-source.cu" or "kernel.cu", {}, options)
-- A worker that exited would be started again for each source, only to fail on the header again.
if has_header and not (program and kiln.files.kind(PCH)) then
  kiln.serve(function()
    error(log, 0)
  end)
end
if prefix == "nvrtc" then keep_freed_memory() end
kiln.serve(job, JOBS_PER_FORK)
