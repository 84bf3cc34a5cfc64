-- Lets a backend of the C family take assembly. Such a request is planned as usual, but in a
-- language that is derived from the backend's own.
local sources = require "kiln.plugins.lib.source"

local M = {}

local derived = {} ---@type table<string, kiln.Language> by the backend's name and the staged name

--- Derives the language of a request's assembly from its backend's.
---@param language kiln.Language
---@param is_preprocessed boolean
---@return kiln.Language
function M.language(language, is_preprocessed)
  local source = is_preprocessed and "kernel.S" or "kernel.s"
  local key = language.name .. source
  derived[key] = derived[key]
    or setmetatable({
      x_name = is_preprocessed and "assembler-with-cpp" or "assembler",
      source = source,
      standard = {},
      is_assembly = true,
    }, { __index = language })
  return derived[key]
end

--- Names the file of assembly that is not preprocessed. An assembler takes a file's name from a
--- line marker, and not from a #line.
---@param path string
---@param text string
---@return string
function M.placed(path, text)
  return (sources.placed(path, text):gsub("^#line", "#"))
end

return M
