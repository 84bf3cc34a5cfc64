-- Which of a unit's flags go to another machine, and what they must be to mean the same there.
local M = {}

---@class kiln.SortedFlags
---@field near string[] for preprocessing
---@field far string[] for compiling
---@field machine string[] those of them that describe the target
---@field is_native? boolean whether any of those means this CPU

-- The first that matches gives a flag's stage, and whether the next word is its value. A flag with
-- no stage may read or write a file, or leave no version in the object: its unit is built here.
local RULES = {
  { "^%-[lL]$", "link", true },
  { "^%-Xlinker$", "link", true },
  { "^%-[lL]", "link" },
  { "^%-Wl,", "link" },
  { "^%-static", "link" },
  { "^%-rdynamic$", "link" },
  { "^%-fuse%-ld=", "link" },
  { "^/.*%.[ao]$", "link" },
  { "^/.*%.so[.%d]*$", "link" },
  { "^%-[DUI]$", "preprocess", true },
  { "^%-i%l+$", "preprocess", true },
  { "^%-[DUIi]", "preprocess" },
  { "^%-nostdinc", "preprocess" },
  { "^%-fno%-canonical%-system%-headers$", "preprocess" },
  { "^%-f%l+%-prefix%-map=", "compile" },
  { "/" },
  { "^%-W[ap]," },
  { "^%-mllvm" },
  { "^%-f.*profile" },
  { "^%-f.*coverage" },
  { "^%-f.*module" },
  { "^%-f.*record" },
  { "^%-f.*list=" },
  { "^%-fbranch%-probabilities" },
  { "^%-fplugin" },
  { "^%-flto" },
  { "^%-fno%-ident" },
  { "^%-gsplit%-dwarf" },
  { "^%-%-param$", "compile", true },
  { "^%-%-param=", "compile" },
  { "^%-[OWfgmw]", "compile" },
  { "^%-std=", "compile" },
  { "^%-pedantic", "compile" },
  { "^%-pthread$", "compile" },
}

---@param word string
---@return string? stage
---@return boolean? takes_value
local function stage_of(word)
  for _, rule in ipairs(RULES) do
    if word:find(rule[1]) then return rule[2], rule[3] end
  end
  return nil
end

---@param nested table
---@param words string[]
---@return string[]
local function flatten(nested, words)
  for i = 1, table.maxn(nested) do
    local item = nested[i]
    if type(item) == "table" then
      flatten(item, words)
    elseif item then
      words[#words + 1] = item
    end
  end
  return words
end

--- Nil if the unit must be built here. A launcher, or an edit by clang's driver, would not travel.
---@param unit kiln.Unit
---@return kiln.SortedFlags?
function M.sort(unit)
  if unit.compiler[2] or os.getenv "CCC_OVERRIDE_OPTIONS" then return nil end
  local flags, stage, is_value = { near = {}, far = {}, machine = {} }, nil, nil
  for _, word in ipairs(flatten({ unit.common, unit.flags.list }, {})) do
    if is_value then
      is_value = false
    else
      stage, is_value = stage_of(word)
    end
    if not stage then return nil end
    if stage ~= "link" then table.insert(flags.near, word) end
    if stage == "compile" then table.insert(flags.far, word) end
    if stage == "compile" and word:find "^%-m" then
      table.insert(flags.machine, word)
      flags.is_native = flags.is_native or word:find "=native" ~= nil
    end
  end
  return flags
end

--- gcc's driver spells "native" out as flags, among which are all of its other -m flags.
---@param flags kiln.SortedFlags
---@param command string that the driver ran
---@return string[]
local function for_gcc(flags, command)
  if not flags.is_native then return flags.far end
  local list = {}
  for word in command:gsub(" %-%-param ", " --param="):gmatch "%S+" do
    if word:find "^%-m" or word:find "^%-%-param=" then table.insert(list, word) end
  end
  for _, word in ipairs(flags.far) do
    if not word:find "^%-m" then table.insert(list, word) end
  end
  return list
end

--- clang's spells it out in words that only its compiler proper takes. distcc would mistake the
--- lack of a feature such as "-lwp" or "-xop" for a flag, so those are given the driver's way.
---@param flags kiln.SortedFlags
---@param command string
---@return string[]
local function for_clang(flags, command)
  local list = { "-Qunused-arguments" }
  for _, word in ipairs(flags.far) do
    if not (word:find "^%-m.*=native" or word == "-fno-gnu-unique") then
      table.insert(list, word)
    end
  end
  if not flags.is_native then return list end
  -- Given no -march, the driver would ask for generic tuning.
  flatten({ "-Xclang", "-tune-cpu", "-Xclang", command:match " %-target%-cpu (%S+)" }, list)
  for option, value in command:gmatch " (%-t%l+%-[cf]%l+) (%S+)" do
    local is_mistakable = value:find "^%-[lxo]"
    flatten(is_mistakable and { "-mno" .. value } or { "-Xclang", option, "-Xclang", value }, list)
  end
  return list
end

--- The flags for the far compiler, with "native" resolved.
---@param flags kiln.SortedFlags
---@param account string what the compiler here printed with -v, given the machine's flags
---@return string[]? none if it is neither gcc nor clang
function M.resolve(flags, account)
  local clang, gcc = account:match " %-cc1( [^\n]*)", account:match "/cc1%l*( [^\n]*)"
  return clang and for_clang(flags, clang) or gcc and for_gcc(flags, gcc) or nil
end

return M
