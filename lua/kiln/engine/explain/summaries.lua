-- A recipe is what the cache remembers of a plan, to say later how another differs from it. It has
-- the steps, but only digests of source lines and of variables' values.
local core = require "kiln.base.core"
local plain = require "kiln.base.plain"

local M = {}

local LINES_MAX, DIGEST = 20000, 4
local SHOWN_MAX = 5 -- differences of one kind
local WHOLE = 20 -- how far apart two sources, or commands, are that have nothing in common

--- Recipes further apart than this differ by over half, and are not versions of one kernel.
M.RELATED_MAX = 2 + WHOLE / 2

local OTHER_PARTS = {
  "the list of outputs",
  "the list of declared inputs",
  "what the backend keys besides its plan, such as the CPU,",
  "the setting salt",
  "the worker",
}

---@class kiln.Recipe
---@field files table<string, { digest: string, lines: string?, origin: string? }>
---@field words string[] of all steps
---@field env table<string, string>
---@field rest string[] digests of the OTHER_PARTS

---@param text string
---@return string
local function short_digest(text)
  return core.hash(text):sub(1, DIGEST)
end

---@param text string
---@return string
local function line_digests(text)
  local digests = {}
  for line in text:gmatch "[^\n]*\n?" do
    if #digests == LINES_MAX then break end
    digests[#digests + 1] = line ~= "" and short_digest(line) or nil
  end
  return table.concat(digests)
end

--- A recipe, encoded, but for its steps.
---@param job kiln.Job
---@return string
function M.summary(job)
  local _, worker, outputs, variables, inputs, key, salt = unpack(core.decode(job.encoded))
  local recipe = { files = {}, env = {} }
  for _, file in ipairs(job.files) do
    local name, text, digest = unpack(file)
    recipe.files[name] = {
      digest = digest or core.hash(text),
      lines = not digest and line_digests(text) or nil,
      origin = text:match '^#line 1 "([^\n]*)"\n',
    }
  end
  for _, variable in ipairs(variables) do
    recipe.env[variable:match "^[^=]*"] = core.hash(variable)
  end
  recipe.rest = {}
  for i, part in ipairs { outputs, inputs, key, salt, worker } do
    recipe.rest[i] = core.digest(part):sub(1, DIGEST)
  end
  return core.encode { plain.canonical(recipe) }
end

---@param encoded string a summary, and then the steps
---@return kiln.Recipe
function M.read(encoded)
  local items = core.decode(encoded)
  local recipe = plain.restore(table.remove(items, 1))
  recipe.words = core.flatten(items)
  return recipe
end

--- How many items two lists begin with, and then end with, in common.
---@param old_count integer
---@param new_count integer
---@param is_same fun(old: integer, new: integer): boolean
---@return integer
---@return integer
local function common_ends(old_count, new_count, is_same)
  local shorter, head, tail = math.min(old_count, new_count), 0, 0
  while head < shorter and is_same(head + 1, head + 1) do
    head = head + 1
  end
  while head + tail < shorter and is_same(old_count - tail, new_count - tail) do
    tail = tail + 1
  end
  return head, tail
end

---@param text string
---@param number integer
---@return string
local function quote_line(text, number)
  for line in text:gmatch "([^\n]*)\n?" do
    number = number - 1
    if number == 0 then return ": " .. line:match("^%s*(.-)%s*$"):sub(1, 100) end
  end
  return ""
end

--- Returns the sentence, and the share of the file that differs.
---@param name string
---@param old string
---@param new string
---@param origin string? the file that a #line directive on the first line names
---@param text string? the new file, if it is at hand
---@return string
---@return number
local function describe_edit(name, old, new, origin, text)
  local old_count, new_count = #old / DIGEST, #new / DIGEST
  local head, tail = common_ends(old_count, new_count, function(i, j)
    return old:sub((i - 1) * DIGEST + 1, i * DIGEST) == new:sub((j - 1) * DIGEST + 1, j * DIGEST)
  end)
  local longer, first, last = math.max(old_count, new_count, 1), head + 1, new_count - tail
  local share = 1 - (head + tail) / longer
  local shift = origin and 1 or 0
  name = origin or name
  if head == LINES_MAX then return ("%s changed after line %d"):format(name, head), share end
  if last < first then return ("%s lost lines after line %d"):format(name, head - shift), share end
  local place = first == last and "at line " .. first - shift
    or ("in lines %d to %d"):format(first - shift, last - shift)
  return ("the source %s changed %s%s"):format(name, place, text and quote_line(text, first) or ""),
    share
end

--- Collects sentences, and how far apart they put two recipes.
---@class kiln.Difference
---@field lines string[]
---@field distance number

---@param difference kiln.Difference
---@param weight number
---@param format string
local function add(difference, weight, format, ...)
  table.insert(difference.lines, format:format(...))
  difference.distance = difference.distance + weight
end

---@param old table<string, any>
---@param new table<string, any>
---@return string[]
local function names_in(old, new)
  local both = plain.copy(old)
  for name in pairs(new) do
    both[name] = true
  end
  return plain.sorted_keys(both)
end

---@param difference kiln.Difference
---@param old kiln.Recipe
---@param new kiln.Recipe
---@param texts table<string, any>
local function compare_files(difference, old, new, texts)
  for _, name in ipairs(names_in(old.files, new.files)) do
    local before, after = old.files[name], new.files[name]
    if not (before and after) then
      add(difference, 3, "the file %s is %s", name, after and "new" or "no longer staged")
    elseif before.digest ~= after.digest and before.lines and after.lines then
      local sentence, share = describe_edit(
        name,
        before.lines,
        after.lines,
        before.origin == after.origin and after.origin or nil,
        texts[name]
      )
      local is_same_file = before.origin == after.origin and (after.origin or ""):find "^/"
      add(difference, 1 + (is_same_file and 1 or WHOLE) * share, "%s", sentence)
    elseif before.digest ~= after.digest then
      add(difference, 2, "the staged artifact %s changed", name)
    end
  end
end

---@param words string[]
---@param others string[]
---@return string[] those of `words` that `others` has fewer of
local function surplus(words, others)
  local counts, extra = {}, {}
  for _, word in ipairs(others) do
    counts[word] = (counts[word] or 0) + 1
  end
  for _, word in ipairs(words) do
    counts[word] = (counts[word] or 0) - 1
    if counts[word] < 0 and word ~= "" then extra[#extra + 1] = word end
  end
  return extra
end

---@param words string[]
---@return string
local function listed(words)
  return table.concat(words, " ", 1, math.min(#words, SHOWN_MAX))
    .. (#words > SHOWN_MAX and " ..." or "")
end

---@param difference kiln.Difference
---@param old string[]
---@param new string[]
local function compare_words(difference, old, new)
  if table.concat(old, "\0") == table.concat(new, "\0") then return end
  local gone, added = surplus(old, new), surplus(new, old)
  local weight = 1 + WHOLE * (#gone + #added) / math.max(1, #surplus(old, {}) + #surplus(new, {}))
  if #gone > 0 and #added > 0 then
    add(difference, weight, "the command has %s in place of %s", listed(added), listed(gone))
  elseif #gone + #added > 0 then
    add(
      difference,
      weight,
      "the command %s %s",
      added[1] and "now has" or "no longer has",
      listed(added[1] and added or gone)
    )
  else
    add(difference, weight, "the command's arguments are in another order")
  end
end

---@param old kiln.Recipe
---@param new kiln.Recipe
---@param texts? table<string, any> the new plan's files, to quote from
---@return kiln.Difference
function M.compare(old, new, texts)
  local difference = { lines = {}, distance = 0 }
  compare_files(difference, old, new, texts or {})
  compare_words(difference, old.words, new.words)
  for _, name in ipairs(names_in(old.env, new.env)) do
    local change = not old.env[name] and "is now set"
      or not new.env[name] and "is no longer set"
      or "changed"
    if old.env[name] ~= new.env[name] then
      add(difference, 1, "the variable %s %s", name, change)
    end
  end
  for i, part in ipairs(OTHER_PARTS) do
    if old.rest[i] ~= new.rest[i] then add(difference, 1, "%s changed", part) end
  end
  return difference
end

return M
