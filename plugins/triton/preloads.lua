-- Divides the import of a Triton request's module into preloads, each of which has a child worker.
-- The module is then imported once for all its variants, and modules that begin alike share what
-- they have in common, such as the seconds that `import torch` takes.
--
-- A preload is the JSON of a list, which kiln_triton_modules.py carries out:
--
--   ["front end", ""]    loads Triton's front end, which a Python host's requests do not need
--   ["root", FOLDER]     puts the folder that the module is imported from in sys.path
--   ["imports", TEXT]    runs import statements that the module would start with
--   ["module", MODULE]   imports the module itself
local jobs = require "kiln.plugins.triton.jobs"
local kiln = require "kiln"

local M = {}

--- A module, as kiln_triton_modules.Definition has it.
---@class kiln.TritonModule
---@field origin string the source's file, or ""
---@field globals table
---@field helpers string[][] each helper's label and source
---@field source string

-- A child worker would save nothing on these packages. Leaving them out lets modules share the
-- children for their other imports.
local QUICK = {}
for name in
  ([[triton __future__ abc collections contextlib dataclasses enum functools itertools logging math
    operator os re sys types typing warnings]]):gmatch "%S+"
do
  QUICK[name] = true
end

-- Each pattern matches one whole statement. The ends of lines are left out of their repetitions, so
-- that nothing else can be part of a match.
local COMMENT = "[ \t]*#[^\n]*\n"
local BLANK = "[ \t\r]*\n"
local REMARKS = { "^" .. COMMENT, "^" .. BLANK }
local IMPORTS = {
  "^import +([%a_][%w_]*)[%w_., ]*",
  "^from +([%a_][%w_]*)[%w_.]* +import +%([%w_,%s]*%)",
  "^from +([%a_][%w_]*)[%w_.]* +import +[%w_,* ]+",
}

--- Returns the position after the comment or the blank line at `at`, if there is one.
---@param text string
---@param at integer
---@return integer?
local function after_remark(text, at)
  for _, pattern in ipairs(REMARKS) do
    local _, last = text:find(pattern, at)
    if last then return last + 1 end
  end
  return nil
end

--- Returns the position after the docstring at `at`, if there is one with no escapes.
---@param text string
---@param at integer
---@return integer?
local function after_docstring(text, at)
  local _, last, content = text:find('^"""(.-)"""', at)
  if not last or content:find "\\" then return nil end
  return after_remark(text, last + 1)
end

--- Reads the import statement at `at`.
---@param text string
---@param at integer
---@return integer? after
---@return { package: string, text: string }? statement
local function read_import(text, at)
  for _, pattern in ipairs(IMPORTS) do
    local _, last, package = text:find(pattern, at)
    local after = last and after_remark(text, last + 1)
    if after then
      return after, { package = package, text = text:sub(at, last):match "^(.-) *$" }
    end
  end
  return nil, nil
end

--- Returns the import statements that a text starts with. It stops at the first line that it does
--- not know, so running these first keeps the order in which Python would import.
---@param text string
---@return { package: string, text: string }[] statements
---@return string rest
function M.leading_imports(text)
  local statements = {}
  local at = 1
  while true do
    local after, statement = read_import(text, at)
    table.insert(statements, statement)
    after = after or after_remark(text, at) or after_docstring(text, at)
    if not after then return statements, text:sub(at) end
    at = after
  end
end

--- Returns the folder from which Python would import a file, and the names of the packages that it
--- would import first, outermost first.
---@param file string
---@return string root
---@return string[] packages
function M.locate(file)
  local root = file:match "^(.*)/"
  local names = {}
  while kiln.files.kind(root .. "/__init__.py") do
    local above, name = root:match "^(.*)/([%a_][%w_]*)$"
    if not above then break end
    table.insert(names, 1, name)
    root = above
  end
  local packages = {}
  for i = 1, #names do
    packages[i] = table.concat(names, ".", 1, i)
  end
  return root == "" and "/" or root, packages
end

--- Returns all the text that a module runs, in order.
---@param module kiln.TritonModule
---@return string
function M.text_of(module)
  local texts = {}
  for i, helper in ipairs(module.helpers) do
    texts[i] = helper[2]
  end
  table.insert(texts, module.source)
  return table.concat(texts, "\n")
end

--- Returns the preloads that come before a module's own. Each package's first import has one to
--- itself, because statements differ more than the packages that they name.
---@param module kiln.TritonModule
---@return string[]
function M.before(module)
  local preloads = {}
  local function add(action, text)
    table.insert(preloads, jobs.json { action, text })
  end

  add("front end", "")
  local own_package
  if module.origin ~= "" then
    local root, packages = M.locate(module.origin)
    add("root", root)
    for _, package in ipairs(packages) do
      add("imports", "import " .. package)
    end
    own_package = packages[1]
  end

  local is_imported = {}
  local pending = {}
  local function add_pending()
    if pending[1] then add("imports", table.concat(pending, "\n")) end
    pending = {}
  end
  for _, statement in ipairs((M.leading_imports(M.text_of(module)))) do
    local package = statement.package
    if package == own_package then break end
    if not QUICK[package] then
      local first = "import " .. package
      if not is_imported[package] then
        add_pending()
        add("imports", first)
      end
      is_imported[package] = true
      if statement.text ~= first then table.insert(pending, statement.text) end
    end
  end
  add_pending()
  return preloads
end

--- Returns all of a module's preloads.
---@param module kiln.TritonModule
---@return string[]
function M.all(module)
  local preloads = M.before(module)
  table.insert(preloads, jobs.json { "module", module })
  return preloads
end

--- Returns a request's module.
---@param request kiln.Request
---@param source string the text of its `source` or `file`
---@return kiln.TritonModule
function M.module_of(request, source)
  local helpers = {}
  for i, helper in ipairs(request.helpers or {}) do
    helpers[i] = { helper.label, helper.source }
  end
  return {
    origin = request.file or "",
    globals = request.globals or {},
    helpers = helpers,
    source = source,
  }
end

return M
