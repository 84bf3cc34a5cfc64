-- This program builds a precompiled header for kiln-cc, if measuring shows that it would pay. It
-- runs detached and at the lowest priority, and its one argument is a request in JSON.
local kiln = require "kiln"
local ledgers = require "kiln.plugins.compilers.headers.ledgers"
local precompiled = require "kiln.plugins.lib.cc.precompiled"
local prefix = require "kiln.plugins.lib.source.prefix"
local preprocessed = require "kiln.plugins.compilers.headers.preprocessed"

local HEADER = precompiled.HEADER
-- Parsing the headers must take this many seconds, and this share of a usual compile.
local PARSE_SECONDS_MIN = 0.25
local PARSE_SHARE_MIN = 0.3
-- A shorter header serves more sources, so it need only have this share of the text.
local TEXT_SHARE_MIN = 0.9
-- A header is up to this many times as large as its text, and may fill this share of the cache.
local GROWTH_MAX = 50
local CACHE_SHARE_MAX = 0.25
-- Building a header takes as long as this many parses. A stale header is built again only after
-- compiles without it have taken that long.
local COST_IN_PARSES = 2
-- A driver called cc may be clang, and then this text makes `survey` fail.
local ONLY_GCC = "#ifdef __clang__\n#error not gcc\n#endif\n"
-- The wall clock says little at a low priority, so a shell reports the processor's time.
local TIMED = { "sh", "-c", '"$@" && times', "sh" }

---@class kiln.HeaderRequest
---@field includes kiln.Include[]
---@field names string[] the ledger for each number of those includes
---@field context kiln.HeaderContext
---@field macros string[] a compile's, each as one word
---@field usual_seconds number how long such a compile takes

local request = kiln.util.json.decode(arg[1]) ---@type kiln.HeaderRequest
local context = request.context

kiln.config.remote_read_only = true -- A header is large, and soon built.
kiln.backend {
  name = "cc-header",
  options = { plan = { type = "any", required = true } },
  key = function()
    return context.cpu
  end,
  plan = function(given)
    return given.plan
  end,
}

---@param plan kiln.Plan
---@return kiln.Artifact
local function build(plan)
  plan.background = true
  local name = request.includes[1].header
  return kiln.build("cc-header", { plan = plan, env = context.variables, name = name })
end

--- Preprocesses and parses all the includes, with all the macros.
---@return kiln.Inclusion[] inclusions
---@return number seconds how long parsing them takes
local function survey()
  local command = { context.command, request.macros, "-x", context.language, HEADER }
  local artifact = build {
    files = { [HEADER] = prefix.directives(request.includes, #request.includes) .. ONLY_GCC },
    steps = {
      { command, "-E", "-dD", "-o", "once.i" },
      { TIMED, command, "-fsyntax-only", stdout = "times" },
    },
    outputs = { "once.i", "times" },
  }
  local seconds = 0
  for minutes, rest in artifact:read("times"):gsub(",", "."):gmatch "(%d+)m([%d.]+)s" do
    seconds = seconds + 60 * minutes + rest
  end
  return preprocessed.inclusions(artifact:read "once.i"), seconds
end

---@param seconds number
---@return boolean
local function pays(seconds)
  if kiln.config.precompile_after == 0 then return true end
  return seconds >= math.max(PARSE_SECONDS_MIN, PARSE_SHARE_MIN * request.usual_seconds)
end

--- Chooses how many of the includes to precompile.
---@param inclusions kiln.Inclusion[]
---@return integer length
---@return string text what they bring in
local function choose_length(inclusions)
  local whole = preprocessed.between(inclusions, 1, #request.includes)
  for length = 1, #request.includes - 1 do
    local text = preprocessed.between(inclusions, 1, length)
    if #text >= TEXT_SHARE_MIN * #whole then return length, text end
  end
  return #request.includes, whole
end

--- Finds the macros whose names are in no header, and in no other macro. This only picks a header
--- to build. Each compile that uses it proves for itself that those macros made no difference.
---@param text string what the headers bring in
---@return table<string, true>
local function unmentioned_macros(text)
  local unmentioned = {}
  local function strike_out(words)
    for name in pairs(unmentioned) do
      local at = words:find(name, 1, true)
      if at and words:find("%f[%w_]" .. name .. "%f[^%w_]", at) then unmentioned[name] = nil end
    end
  end
  for _, word in ipairs(request.macros) do
    local name = ledgers.macro_of(word)
    if name then unmentioned[name] = true end
  end
  for _, word in ipairs(request.macros) do
    strike_out(word:match "=.*" or "")
  end
  for path in pairs(preprocessed.files(text)) do
    strike_out(kiln.files.read(path))
  end
  return unmentioned
end

--- Builds a header, with the output "twice.i", which shows its includes made twice over. A source
--- keeps its own directives, so they must change nothing after the header.
---@param length integer
---@param macros string[]
---@return kiln.Artifact? header nil if it must not be used
local function build_header(length, macros)
  local text = prefix.directives(request.includes, length)
  local command = { context.command, macros }
  local plan = precompiled.plan {
    command = command,
    language = context.language,
    text = text,
    base_file = "kiln-source",
    strict = {},
  }
  plan.files["twice.h"] = text .. text
  local steps = plan.steps --[[@as kiln.Step[] ]]
  table.insert(steps, { command, "-E", "-dD", "-x", context.language, "twice.h", "-o", "twice.i" })
  table.insert(steps, { "test", "-s", HEADER .. ".gch" })
  table.insert(plan.outputs, "twice.i")
  local header = build(plan)
  local inclusions = preprocessed.inclusions(header:read "twice.i")
  local once = preprocessed.between(inclusions, 1, length)
  local again = preprocessed.between(inclusions, length + 1, 2 * length)
  if header.log ~= "" or not preprocessed.is_idempotent(once, again) then return nil end
  return header
end

--- A header from a relative folder would have another name here, and so another __FILE__.
---@param text string what the headers bring in
---@return boolean
local function has_relative_file(text)
  for _, folder in ipairs(context.relative_folders) do
    if text:find('# 1 "' .. folder .. "/", 1, true) then return true end
  end
  return false
end

local inclusions, seconds = survey()
local length, text = choose_length(inclusions)
local fits = GROWTH_MAX * #text <= CACHE_SHARE_MAX * kiln.config.max_size
if not (fits and pays(seconds)) or has_relative_file(text) then return end
local unmentioned = unmentioned_macros(text)
local kept = ledgers.split_macros(request.macros, unmentioned)
local header = build_header(length, kept)
if not header then return end
local name = request.names[length]
kiln.store.put(ledgers.header_name(name, kept), header.key)
ledgers.update(name, function(ledger)
  for _, word in ipairs(request.macros) do
    local macro = ledgers.macro_of(word)
    if macro then ledger.unmentioned[macro] = unmentioned[macro] end
  end
  ledger.credit = 0
  if header.outcome == "compiled" then
    ledger.due = math.min(ledger.due, COST_IN_PARSES * seconds)
  end
end)
