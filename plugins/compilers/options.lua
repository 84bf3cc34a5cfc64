-- Finds the options that a toolchain got other than as arguments: from response files, from its
-- configuration and from variables.
local syntax = require "kiln.plugins.lib.flags.syntax"

local M = {}

local VARIABLES = [[
  CCC_OVERRIDE_OPTIONS NVCC_PREPEND_FLAGS NVCC_APPEND_FLAGS NVCC_CCBIN INCLUDES SYSTEM_INCLUDES
  LIBRARIES CUDAFE_FLAGS PTXAS_FLAGS OCG_FLAGS NVLINK_FLAGS NVVM_FLAGS
]]
-- The operand of each of these flags is a file of options, or several with commas between them.
local FILE_FLAGS = { "%-specs", "%-%-config", "%-%-options%-file", "%-optf" }

--- Says whether a path can be read without waiting, or taking its text from another reader.
---@param path string
---@return boolean
function M.is_rereadable(path)
  if path:find "^/dev/" or path:find "^/proc/" then return false end
  local kind = require("kiln").files.kind(path) -- Most hits from other checkouts need not load it.
  return kind == "file" or kind == "program"
end

--- Reads a file, or as much as a limit allows. A file that cannot be read seems empty.
---@param path string
---@param limit? integer
---@return string
function M.read(path, limit)
  local file = io.open(path, "rb")
  if not file then return "" end
  local text = file:read(limit or "*a")
  file:close()
  return text or ""
end

--- Lists the files of options that some words name.
---@param words string[]
---@return string[]
local function named_files(words)
  local paths = {}
  local text = "\n" .. table.concat(words, "\n")
  for path in text:gmatch "\n@([^\n]+)" do
    table.insert(paths, path)
  end
  for path in text:gmatch "[,=]@([^\n,]+)" do
    table.insert(paths, path)
  end
  for _, flag in ipairs(FILE_FLAGS) do
    for list in text:gmatch(flag .. "[=,\n]([^\n]+)") do
      for path in list:gmatch "[^,]+" do
        table.insert(paths, path)
      end
    end
  end
  return paths
end

--- Reads a file of options. A spec file loses what is only its own syntax, which a reader would
--- take for a shell's, or for the name of a plugin.
---@param path string
---@return string
local function read_options(path)
  local text = M.read(path)
  if not (path:find "specs?$" and text:find "^%*[%w_]+:\n") then return text end
  return (text:gsub("%-plugin%s+%%%(linker_plugin_file%)", ""):gsub("[$;|&]", " "))
end

--- Gives the text of all the options that a run had beyond its arguments.
---@param invocation kiln.Invocation
---@param run kiln.Run
---@return string
function M.hidden(invocation, run)
  local texts = {}
  local paths = named_files(invocation.argv)
  local function add(text)
    table.insert(texts, text)
    local named = text:find "[@-]" and named_files(syntax.split(text)) or {}
    table.move(named, 1, #named, #paths + 1, paths)
  end
  for name in VARIABLES:gmatch "%S+" do
    if invocation.variables[name] then add(invocation.variables[name]) end
  end
  local names = {} -- A driver may find a named file in a folder of its own.
  for _, path in ipairs(paths) do
    names[path:match "[^/]*$"] = true
  end
  for _, path in ipairs(run.reads) do
    local name = path:match ".*/(.*)"
    if name:find "specs?$" or name:find "%.cfg$" or names[name] then table.insert(paths, path) end
  end
  local seen = {}
  for _, path in ipairs(paths) do
    if not seen[path] and M.is_rereadable(path) then add(read_options(path)) end
    seen[path] = true
  end
  return table.concat(texts, "\n")
end

return M
