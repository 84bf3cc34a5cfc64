-- A summary is what the cache keeps of a plan, so that it can later say how another plan differs.
-- It has the steps in full. Of source lines and of variables' values it has only digests, because
-- they may be large or secret. This file makes, reads and compares summaries.
--
-- A stored summary is the wire encoding of a kiln.PlanSummary without `words`, followed by the
-- encoded steps.
local blobs = require "kiln.store.blobs"
local core = require "kiln.base.core"
local nearest = require "kiln.engine.explain.nearest"
local plain = require "kiln.base.plain"
local shell = require "kiln.engine.shell"

local M = {}

local SHORT_DIGEST_SIZE = 4 -- nearest.lua compares digests of this size.
local LINES_MAX = 20000
local WORDS_SHOWN_MAX = 5
local QUOTED_BYTES_MAX = 100

-- A change weighs 1, apart from these. The last is added for a source or a command, in proportion
-- to how much of it differs.
local OTHER_ARTIFACT_WEIGHT = 2
local OTHER_FILE_WEIGHT = 3
local WHOLE_WEIGHT = 20

--- Plans that are this far apart differ by over half, and are not versions of one kernel.
M.UNRELATED_DISTANCE = 2 + WHOLE_WEIGHT / 2

-- These name the parts in a summary's `rest`, in order.
local OTHER_PARTS = {
  "the list of outputs",
  "the list of declared inputs",
  "what the backend keys besides its plan, such as the CPU,",
  "the setting salt",
  "the worker",
  "the declaration of tool caches or noise",
}

---@class kiln.FileSummary
---@field digest string
---@field lines? string a short digest of each line; nil for a staged artifact
---@field origin? string the file that a #line directive on the first line names

---@class kiln.PlanSummary
---@field files table<string, kiln.FileSummary> by name
---@field words string[] the words of all the steps
---@field env table<string, string> a digest of each variable, by name
---@field rest string[] a short digest of each of the OTHER_PARTS
---@field is_auxiliary? boolean whether the plan is a prerequisite, or runs in the background
---@field keys? string[] for a command of kiln-cc, all the keys under which it is looked up
---@field levels? kiln.LevelSummary[] what each of those adds, up to the key of this summary
---@field restores? string[] the files that the command left

--- Both fields hold digests. The keys of `parts` are phrases, such as "the umask".
---@class kiln.LevelSummary
---@field env table<string, string>
---@field parts table<string, string>

--- Encodes the summary of a job's plan, apart from its steps.
---@param job kiln.Job
---@return string
function M.summary(job)
  local _, worker, outputs, variables, inputs, key, salt = unpack(core.decode(job.encoded))
  local summary = { files = {}, env = {}, rest = {} }
  summary.is_auxiliary = job.is_prerequisite or job.background or nil
  for _, file in ipairs(job.files) do
    local name, text, artifact_digest = unpack(file)
    text = blobs.without_file_digests(text) -- A kept source moves with each edit.
    summary.files[name] = {
      digest = artifact_digest or core.hash(text),
      lines = not artifact_digest and core.hash_lines(text, SHORT_DIGEST_SIZE, LINES_MAX) or nil,
      origin = text:match '^#line 1 "([^\n]*)"\n',
    }
  end
  for _, variable in ipairs(variables) do
    summary.env[variable:match "^[^=]*"] = core.hash(variable)
  end
  local tools = job.tool_state and { job.plan.caches or {}, job.tool_state.noise }
  for i, part in ipairs { outputs, inputs, key, salt, worker, tools and plain.canonical(tools) } do
    summary.rest[i] = core.digest(part):sub(1, SHORT_DIGEST_SIZE)
  end
  return core.encode { plain.canonical(summary) }
end

--- Encodes the whole summary of a command that has no plan.
---@param argv string[]
---@param fields { keys: string[], levels: kiln.LevelSummary[], restores: string[] }
---@return string
function M.of_command(argv, fields)
  local summary = plain.copy(fields) ---@type table
  summary.files = {}
  summary.env = {}
  summary.rest = {}
  return core.encode { plain.canonical(summary), { argv, "", {}, "", "", "", "", "" } }
end

---@param encoded string what `summary` returned, followed by the encoded steps
---@return kiln.PlanSummary
function M.read(encoded)
  local items = core.decode(encoded)
  local summary = plain.restore(table.remove(items, 1))
  summary.words = core.flatten(items)
  for i, word in ipairs(summary.words) do
    summary.words[i] = blobs.without_file_digests(word)
  end
  return summary
end

--- Says whether a key's plan only makes other builds on this machine quicker.
---@param store kiln.Store
---@param key string
---@return boolean
function M.is_auxiliary(store, key)
  local encoded = store:summary(key)
  return encoded ~= nil and plain.restore(core.decode(encoded)[1]).is_auxiliary == true
end

--- Returns the commands of a key's plan, if the store has its summary.
---@param store kiln.Store
---@param key string
---@return string[]?
function M.commands(store, key)
  local encoded = store:summary(key)
  if not encoded then return nil end
  local items = core.decode(encoded)
  local commands = {}
  for i = 2, #items do
    table.insert(commands, shell.command(shell.read_step(items[i])))
  end
  return commands
end

--- Returns a command of kiln-cc and the files that it left, if the store has its key's summary.
---@param store kiln.Store
---@param key string
---@return string? command
---@return string[]? restores
function M.command(store, key)
  local encoded = store:summary(key)
  if not encoded then return nil end
  local summary, step = unpack(core.decode(encoded))
  return shell.command(shell.read_step(step)), plain.restore(summary).restores
end

---@param text string
---@param number integer
---@return string quotation a colon and that line of the text, or ""
local function quote_line(text, number)
  local count = 0
  for line in text:gmatch "([^\n]*)\n?" do
    count = count + 1
    if count == number then
      local trimmed = line:match("^.*%S", line:match "^%s*()") or ""
      return ": " .. trimmed:sub(1, QUOTED_BYTES_MAX)
    end
  end
  return ""
end

--- Says where a source was edited.
---@param edit kiln.TextEdit
---@param name string the staged file's name
---@param origin string? the user's file, whose lines follow a #line directive in the staged file
---@param text string? the new staged file, if it is at hand
---@return string
local function describe_edit(edit, name, origin, text)
  name = origin or name
  if edit.first > LINES_MAX then return ("%s changed after line %d"):format(name, LINES_MAX) end
  local directive_lines = origin and 1 or 0
  local first, last = edit.first - directive_lines, edit.last - directive_lines
  if last < first then return ("%s lost lines after line %d"):format(name, first - 1) end
  local place = first == last and "at line " .. first or ("in lines %d to %d"):format(first, last)
  local quotation = text and quote_line(text, edit.first) or ""
  return ("the source %s changed %s%s"):format(name, place, quotation)
end

--- Two versions of the user's one file are close, however much of the file has changed.
---@param difference kiln.Difference
---@param name string
---@param old kiln.FileSummary
---@param new kiln.FileSummary
---@param text string?
local function compare_sources(difference, name, old, new, text)
  local edit = nearest.find_edit(old.lines, new.lines)
  local origin = old.origin == new.origin and new.origin or nil
  local is_same_file = origin and origin:find "^/"
  local weight = 1 + (is_same_file and 1 or WHOLE_WEIGHT) * edit.share
  difference:add(weight, "%s", describe_edit(edit, name, origin, text))
end

---@param difference kiln.Difference
---@param old_files table<string, kiln.FileSummary>
---@param new_files table<string, kiln.FileSummary>
---@param texts table<string, any>
local function compare_files(difference, old_files, new_files, texts)
  for _, name in ipairs(nearest.names_in(old_files, new_files)) do
    local old, new = old_files[name], new_files[name]
    if not (old and new) then
      local change = new and "new" or "no longer staged"
      difference:add(OTHER_FILE_WEIGHT, "the file %s is %s", name, change)
    elseif old.digest ~= new.digest and old.lines and new.lines then
      compare_sources(difference, name, old, new, texts[name])
    elseif old.digest ~= new.digest then
      difference:add(OTHER_ARTIFACT_WEIGHT, "the staged artifact %s changed", name)
    end
  end
end

--- Subtracts one multiset of words from another. Empty words are left out.
---@param words string[]
---@param others string[]
---@return string[] extra each word as many times as it occurs more often in `words`
local function subtract(words, others)
  local counts = {}
  for _, word in ipairs(others) do
    counts[word] = (counts[word] or 0) + 1
  end
  local extra = {}
  for _, word in ipairs(words) do
    counts[word] = (counts[word] or 0) - 1
    if counts[word] < 0 and word ~= "" then table.insert(extra, word) end
  end
  return extra
end

---@param words string[]
---@return string
local function show_words(words)
  local shown = table.concat(words, " ", 1, math.min(#words, WORDS_SHOWN_MAX))
  return #words > WORDS_SHOWN_MAX and shown .. " ..." or shown
end

---@param difference kiln.Difference
---@param old string[]
---@param new string[]
local function compare_words(difference, old, new)
  if table.concat(old, "\0") == table.concat(new, "\0") then return end
  local removed, added = subtract(old, new), subtract(new, old)
  local total = #subtract(old, {}) + #subtract(new, {})
  local weight = 1 + WHOLE_WEIGHT * (#removed + #added) / math.max(1, total)
  if removed[1] and added[1] then
    local format = "the command has %s in place of %s"
    difference:add(weight, format, show_words(added), show_words(removed))
  elseif added[1] then
    difference:add(weight, "the command now has %s", show_words(added))
  elseif removed[1] then
    difference:add(weight, "the command no longer has %s", show_words(removed))
  else
    difference:add(weight, "the command's arguments are in another order")
  end
end

---@param difference kiln.Difference
---@param old table<string, string>
---@param new table<string, string>
local function compare_variables(difference, old, new)
  for _, name in ipairs(nearest.names_in(old, new)) do
    if not old[name] then
      difference:add(1, "the variable %s is now set", name)
    elseif not new[name] then
      difference:add(1, "the variable %s is no longer set", name)
    elseif old[name] ~= new[name] then
      difference:add(1, "the variable %s changed", name)
    end
  end
end

--- A level that only one of two commands has was no reason for the other to miss.
---@param difference kiln.Difference
---@param old kiln.LevelSummary[]
---@param new kiln.LevelSummary[]
local function compare_levels(difference, old, new)
  for i = 1, math.min(#old, #new) do
    compare_variables(difference, old[i].env, new[i].env)
    for _, part in ipairs(nearest.names_in(old[i].parts, new[i].parts)) do
      if old[i].parts[part] ~= new[i].parts[part] then difference:add(1, "%s changed", part) end
    end
  end
end

--- Says how a new plan differs from an old one.
---@param old kiln.PlanSummary
---@param new kiln.PlanSummary
---@param texts? table<string, any> the new plan's files, to quote changed lines from
---@return kiln.Difference
function M.compare(old, new, texts)
  local difference = nearest.new_difference()
  compare_files(difference, old.files, new.files, texts or {})
  compare_words(difference, old.words, new.words)
  compare_variables(difference, old.env, new.env)
  compare_levels(difference, old.levels or {}, new.levels or {})
  for i, part in ipairs(OTHER_PARTS) do
    if old.rest[i] ~= new.rest[i] then difference:add(1, "%s changed", part) end
  end
  return difference
end

return M
