-- Reads the manual, so that its examples can be run and its links followed. The manual is
-- README.md, CHANGELOG.md and every page under docs/. Each page is cut into sections at its
-- headings, and each section into prose and fenced blocks.
local disk = require "support.disk"

local M = {}

--- A block whose first line is a comment like `-- model.lua` or `/* host.c */` is that file.
local function file_named(text)
  return text:match "^[-#/*!]+ ([%w_/]+%.%w+)[ */]*\n"
end

--- A section's link ends with the anchor that GitHub gives its heading.
local function new_section(page, heading)
  local anchor = heading and "#" .. heading:lower():gsub("[^%w _-]", ""):gsub(" ", "-")
  return { page = page, link = page .. (anchor or ""), prose = "", blocks = {} }
end

--- Returns the sections of one page. Each has `page`, `link`, `prose` and `blocks`. Each block has
--- `language`, `text`, `place` and, if it names itself as one, `file`.
function M.parse(page, text)
  local sections = { new_section(page) }
  local number = 0
  local block, fence
  for line in text:gmatch "([^\n]*)\n?" do
    number = number + 1
    local section = sections[#sections]
    local marks, language = line:match "^[%s>]*([`~][`~][`~]+)%s*(.*)$"
    if block and marks == fence then
      block.file = file_named(block.text)
      block = nil
    elseif block then
      block.text = block.text .. line .. "\n"
    elseif marks then
      block = { language = language, text = "", place = page .. ":" .. number }
      fence = marks
      table.insert(section.blocks, block)
    elseif line:find "^##+ " then
      table.insert(sections, new_section(page, line:match " (.*)"))
    else
      section.prose = section.prose .. line .. "\n"
    end
  end
  assert(not block, page .. " has a fence that is not closed")
  return sections
end

local function add_pages(pages, folder)
  for _, path in ipairs(disk.list(folder)) do
    if path:find "%.md$" then table.insert(pages, path:sub(#disk.root + 2)) end
    add_pages(pages, path)
  end
  return pages
end

--- Returns the path of each page, from the root of the checkout.
function M.pages()
  return add_pages({ "README.md", "CHANGELOG.md" }, disk.root .. "/docs")
end

--- Returns the text of a page.
function M.read(page)
  return assert(disk.read(disk.root .. "/" .. page), page)
end

--- Returns the sections of all the pages.
function M.sections()
  local sections = {}
  for _, page in ipairs(M.pages()) do
    for _, section in ipairs(M.parse(page, M.read(page))) do
      table.insert(sections, section)
    end
  end
  return sections
end

--- Turns a link that is relative to a page into one from the root of the checkout.
local function resolve(page, link)
  if link:find "^#" then return page .. link end
  local parts = {}
  for part in (page:gsub("[^/]*$", "") .. link):gmatch "[^/]+" do
    if part == ".." and #parts > 0 then
      table.remove(parts)
    else
      table.insert(parts, part)
    end
  end
  return table.concat(parts, "/")
end

--- Returns where a section's relative links lead, from the root of the checkout.
function M.links(section)
  local links = {}
  for link in section.prose:gsub("`[^`]*`", ""):gmatch "%]%(([^):]*)%)" do
    table.insert(links, resolve(section.page, link))
  end
  return links
end

return M
