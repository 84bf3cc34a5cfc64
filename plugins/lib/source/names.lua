-- Names a request's source and output after its `file` or its `name`, so that compilers, linkers,
-- debuggers and profilers call each kernel what its author does. A source that was given as text
-- is in no file that those tools could show, so for them it is kept in the cache.
local kiln = require "kiln"
local sources = require "kiln.plugins.lib.source"

local M = {}

--- The stem of a request that has neither a file nor a name.
M.DEFAULT = "kernel"

--- kiln.jit puts this directive after each text of the user's in the source that it generates.
M.GENERATED = '#line 1 "the code around the kernel"'

local STEM_MAX = 120 -- Tools add to a stem, and a file's name has at most 255 bytes.
local SUFFIXES = {}
for suffix in ("c cc cp cpp cxx c++ C CPP cu hip cl s S"):gmatch "%S+" do
  SUFFIXES[suffix] = true
end

--- Makes a stem that no shell, driver or depfile misreads, and that none of kiln's own files has.
---@param text string
---@return string
local function as_stem(text)
  if text:find "^%w[%w_]*$" and #text <= STEM_MAX then return text end
  local stem = text:gsub("[^%w_.+%-]", "_"):gsub("^[.+%-]", "_"):gsub("^kiln%-", "kiln_")
  stem = stem:gsub("%.d$", "_d")
  local is_lossy = #stem > STEM_MAX or text:find "[\128-\255]"
  return is_lossy and stem:sub(1, STEM_MAX) .. "-" .. kiln.hash(text):sub(1, 8) or stem
end

--- Tells whether a file's name has the suffix of a source.
---@param name string
---@return boolean
function M.is_source(name)
  return SUFFIXES[name:match "%.([%w+]+)$"] == true
end

--- Gives the stem of a request's `name`, which may be spelt as a source file's.
---@param name string
---@return string
local function stem_of_name(name)
  local stem, suffix = name:match "^(.+)%.([%w+]+)$"
  return as_stem(SUFFIXES[suffix] and stem or name)
end

--- Gives the stems of a request's source and of its output. A file names the source and a name
--- names the output, and either stands in for the other.
---
--- The symbols of a kiln.jit kernel have its name already, and other file names would change the
--- bytes by which stored winners know it. So it has the default stems, unless it `is_inspected`.
---@param request kiln.Request
---@param is_inspected? boolean whether it is built for a debugger, a profiler or coverage
---@return string source
---@return string output
function M.stems(request, is_inspected)
  local name = request.name ~= "" and request.name or nil
  if request.file then
    local base = request.file:match "[^/]*$"
    local stem = as_stem(base:match "^(.+)%.[^.]*$" or base)
    local is_files_name = not name or name:match "[^/]*$" == base
    return stem, is_files_name and stem or stem_of_name(name --[[@as string]])
  end
  if not name then return M.DEFAULT, M.DEFAULT end
  local is_generated = not is_inspected and (request.source or ""):find(M.GENERATED, 1, true)
  local stem = is_generated and M.DEFAULT or stem_of_name(name)
  return stem, stem
end

--- Is the `alias` of a backend whose first output is named by `stems`.
---@param output string that output's name
---@param request kiln.Request
---@return string alias the name that it has in a request with no name
function M.alias(output, request)
  return M.DEFAULT .. (request.output ~= "executable" and output:match "%.%w+$" or "")
end

local DEBUG_FLAGS = {
  "^%-g[1-3]?$",
  "^%-ggdb[1-3]?$",
  "^%-gdwarf",
  "^%-gline%-",
  "^%-gmlt$",
  "^%-gsplit%-dwarf",
  "^%-%-debug$",
  "^%-G$", -- This and the rest are CUDA's.
  "^%-lineinfo$",
  "^%-%-device%-debug$",
  "^%-%-generate%-line%-info$",
  "^%-Xcompiler=%-g$",
}

--- Tells whether flags ask for debug information. A mistake changes only which source is shown.
---@param ... string[] the words of the flags
---@return boolean
function M.asks_for_debug_info(...)
  local asks = false
  for _, words in ipairs { ... } do
    for _, word in ipairs(words) do
      if word == "-g0" then asks = false end
      for _, pattern in ipairs(word:find "^%-%-?[gdGlX]" and DEBUG_FLAGS or {}) do
        asks = asks or word:find(pattern) ~= nil
      end
    end
  end
  return asks
end

--- Keeps a text in a file of the cache, unless the settings forbid that.
---@param request kiln.Request the file is not evicted while its artifact or library is in use
---@param name string the file's name
---@param text string
---@return string? path
function M.keep(request, name, text)
  return kiln.config.keep_sources and kiln.store.file(name, text, request) or nil
end

local PART = '#line 1 "([%w_.]+)"\n(.-)\n\n' .. M.GENERATED:gsub("%p", "%%%0")

--- Keeps each text that kiln.jit has placed in a source, and makes its #line name the kept file.
---@param request kiln.Request
---@param text string
---@return string text
function M.keep_parts(request, text)
  if not text:find(M.GENERATED, 1, true) then return text end
  return (
    text:gsub(PART, function(label, part)
      local name = label:gsub("^kernel%f[.]", (M.stems(request, true)))
      local path = M.keep(request, name, part)
      return path and sources.placed(path, part) .. "\n\n" .. M.GENERATED
    end)
  )
end

return M
