-- The fenced blocks of README.md and docs/, by the heading that they stand under.
local disk = require "support.disk"

local M = {}

--- A block whose first line is a comment like `-- model.lua` or `/* host.c */` is that file.
local function file_named(text)
  return text:match "^[-#/*]+ ([%w_]+%.%a+)[ */]*\n"
end

local function new_section(page, heading)
  local anchor = heading and "#" .. heading:lower():gsub("[^%w _-]", ""):gsub(" ", "-")
  return { link = page .. (anchor or ""), prose = "", blocks = {} }
end

--- Each has `link`, `prose` and `blocks`, which have `language`, `text`, `place` and any `file`.
function M.parse(page, text)
  local sections, number, block, fence = { new_section(page) }, 0, nil, nil
  for line in text:gmatch "([^\n]*)\n?" do
    number = number + 1
    local marks, language = line:match "^[%s>]*([`~][`~][`~]+)%s*(.*)$"
    if block and marks == fence then
      block.file, block = file_named(block.text), nil
    elseif block then
      block.text = block.text .. line .. "\n"
    elseif marks then
      block, fence = { language = language, text = "", place = page .. ":" .. number }, marks
      table.insert(sections[#sections].blocks, block)
    elseif line:find "^##+ " then
      sections[#sections + 1] = new_section(page, line:match " (.*)")
    else
      sections[#sections].prose = sections[#sections].prose .. line .. "\n"
    end
  end
  assert(not block, page .. " has a fence that is not closed")
  return sections
end

function M.sections()
  local paths, sections = { disk.root .. "/README.md", unpack(disk.list(disk.root .. "/docs")) }, {}
  for _, path in ipairs(paths) do
    local page = path:match "[^/]*%.md$"
    for _, section in ipairs(page and M.parse(page, disk.read(path)) or {}) do
      sections[#sections + 1] = section
    end
  end
  return sections
end

return M
