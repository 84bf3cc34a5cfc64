-- The last step of a C or C++ check (see init.lua), run as a script. It reads what the earlier
-- steps left, and writes two files. `fingerprint` is a digest of the preprocessed source and the
-- driver's commands, and `fingerprint.d` is a depfile of the tools and other files that they use.
local archives = require "kiln.plugins.lib.cc.checks.archives"
local kiln = require "kiln"
local literals = require "kiln.plugins.lib.cc.checks.literals"
local results = require "kiln.plugins.lib.results"

local work = os.getenv "PWD" --[[@as string]]
local temporary = os.getenv "TMPDIR" --[[@as string]]
local used = {} ---@type string[] the depfile's paths, in the order in which they were found
local is_used = {} ---@type table<string, true>

---@param name string
---@return string its bytes, or "" if the steps had no cause to write it
local function read(name)
  local file = io.open(name, "rb")
  local bytes = file and file:read "*a"
  if file then file:close() end
  return bytes or ""
end

--- Records why the check cannot vouch for the build, which is then not cached.
---@param format string
local function mark_uncacheable(format, ...)
  results.forbid_keeping(format:format(...))
end

--- Adds a path to the depfile, if it is absolute and names a file.
---@param path string?
local function use_if_file(path)
  if not (path and path:find "^/") or is_used[path] then return end
  local kind = kiln.files.kind(path)
  if kind ~= "file" and kind ~= "program" then return end
  is_used[path] = true
  table.insert(used, path)
end

---@param name string a program's name or path, as it was started
local function use_program(name)
  local path = kiln.which(name)
  if not path then mark_uncacheable("the tool %s cannot be found to be checked", name) end
  use_if_file(path)
end

--- Notes the programs and libraries that the dynamic loader reported in a log, under LD_DEBUG.
---@param name string
---@return string log the log without that report
local function read_log(name)
  local log = read(name):gsub(" *%d+:\t([^\n]*)\n", function(line)
    local program = line:match "^initialize program: (.*)"
    if program then use_program(program) end
    use_if_file(line:match "^calling init: (.*)")
    return ""
  end)
  return log
end

--- Splits a command as -### prints it: a word is bare, or in double quotes with backslashes.
---@param line string
---@return string[]
local function split(line)
  local words = {}
  -- An escaped quote is hidden as "\0q" until the words are apart.
  line = line:gsub('\\(["\\$])', { ['"'] = "\0q", ["\\"] = "\\", ["$"] = "$" })
  local at = line:find "%S"
  while at do
    local word, after = line:match('^"([^"]*)"()', at)
    if not word then
      word, after = line:match("^(%S+)()", at)
    end
    words[#words + 1] = word:gsub("%zq", '"')
    at = line:find("%S", after)
  end
  return words
end

--- Notes any file that a command's word names. Returns the word without any scratch path, since
--- that differs from run to run.
---@param word string
---@return string
local function read_word(word)
  local scratch = word:find(temporary, 1, true) or word:find(work, 1, true)
  if scratch then return word:sub(1, scratch - 1) end
  local value = word:match "=(/.*)"
  use_if_file(word:match "^@?(.*)")
  use_if_file(value)
  if value and word:find "^%-f" and kiln.files.kind(value) == "folder" then
    mark_uncacheable("what the compiler reads for %s cannot be checked", word)
  end
  return word
end

--- Reads the commands that the driver would run, behind any wrapper.
---@return string[][]
local function read_commands()
  local commands = {}
  for line in ("\n" .. read_log "commands.log"):gmatch "\n ([^ (\n][^\n]*)" do
    local words = split(line)
    use_program(words[1])
    for i, word in ipairs(words) do
      words[i] = read_word(word)
    end
    commands[#commands + 1] = words
  end
  if not commands[1] then mark_uncacheable "the compiler does not say which tools it runs" end
  return commands
end

--- Reads the preprocessed source, and looks in it for inputs that no tool would report.
---@return string
local function read_preprocessed()
  local text = read "preprocessed"
  use_if_file(text:match '#pragma GCC pch_preprocess "([^\n]*)"')
  local directive = literals.find_reading_directive(text)
  if directive then
    mark_uncacheable("what the assembler may read through %s cannot be checked", directive)
  end
  if text:find "#%s*pragma%s+comment%s*%(%s*lib" then
    mark_uncacheable "where the linker finds a library that a pragma names cannot be checked"
  end
  return text
end

--- Notes the members of the thin archives in the linker's depfile, which has an empty rule for
--- each input.
local function use_thin_members()
  for target in read("link.d"):gmatch "\n([^\n]+):%f[\n]" do
    local path = target:gsub("\\([ #])", "%1"):gsub("%$%$", "$")
    for _, member in ipairs(archives.thin_members(path)) do
      use_if_file(member)
    end
  end
end

use_thin_members()
-- A linker that is a script, or is linked statically, shows only in its own report of its command.
for path in ("\n" .. read_log "empty.log"):gmatch "\n(/%S+)" do
  use_if_file(path)
end
results.write(
  "fingerprint",
  kiln.hash { read_preprocessed(), read_log "preprocessed.log", read_commands() }
)
results.write_depfile("fingerprint.d", used)
