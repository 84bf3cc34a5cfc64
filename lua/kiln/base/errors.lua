-- The errors that kiln raises. Each is a table with a `kind`, so that a caller can tell a mistake
-- in its own request from a compile error or a full disk. This module also words the errors for a
-- misspelt name, which suggest the nearest valid name, and checks the fields of a user's table.
local M = {}

---@alias kiln.ErrorKind
---| "usage" # a mistake in a request, a setting or a call
---| "plugin" # a mistake in a backend
---| "compile" # the toolchain rejected the source
---| "miss" # a cache miss, while compiling is forbidden
---| "toolchain" # a program could not be started
---| "timeout" # a job ran for too long
---| "killed" # a signal ended a job
---| "cancelled"
---| "cycle" # requests or tasks wait for each other
---| "limit" # something is too large, too deep or too numerous
---| "load" # a built library or binary cannot be loaded
---| "device" # a GPU or its driver is missing, or reported an error
---| "exception" # a C++ exception left a loaded function
---| "system" # the operating system reported an error
---| "tune" # no autotuning candidate ran correctly
---| "script" # to a host: a script raised an error of its own
---| "python" # a Python function that Lua called raised an exception
---| "task" # from `kiln.wait`: a task raised an error of its own

---@class kiln.Error
---@field kind kiln.ErrorKind
---@field message string
---@field command? string repeats a failed build when pasted into a shell
---@field log? string what the toolchain printed
---@field scratch? string the copy of its scratch folder that the setting keep_scratch asked for
---@field reasons? string[] why the request missed the cache
---@field results? table from `kiln.wait`: the results of the futures that succeeded
---@field errors? table from `kiln.wait`: each failure, in its future's place
---@field all? kiln.Error[] if several things failed, each different error
---@field rows? kiln.Row[] of a "tune" error: what became of each candidate
---@field cause? any of a "task" error: what was raised
local Error = {}

function Error:__tostring()
  if not self.command then return self.message end
  return ("%s\nto repeat %s: %s"):format(
    self.message,
    self.all and "the first" or "it",
    self.command
  )
end

--- An error can be joined to a string, as a plain error message can.
function Error.__concat(left, right)
  return tostring(left) .. tostring(right)
end

--- Returns an error without raising it.
---@param kind kiln.ErrorKind
---@param format string as for `string.format`; with no more arguments, the message as it is
---@return kiln.Error
function M.new(kind, format, ...)
  local message = select("#", ...) > 0 and format:format(...) or format
  return setmetatable({ kind = kind, message = message }, Error)
end

--- Raises one of kiln's errors. Backends know this function as `kiln.fail`.
---@param kind kiln.ErrorKind what went wrong, such as "usage"
---@param format string as for `string.format`; with no more arguments, the message as it is
---@param ... any the values to format
---@return any never
function M.raise(kind, format, ...)
  error(M.new(kind, format, ...))
end

--- Returns one error for several. It is like the first, but has all their messages. An error that
--- has spread through several stages of a pipeline is counted once.
---@param list kiln.Error[]
---@return kiln.Error
function M.join(list)
  local all = {}
  local messages = {}
  local is_listed = {}
  for _, failure in ipairs(list) do
    for _, each in ipairs(failure.all or { failure }) do
      if not is_listed[each.message] then
        table.insert(all, each)
        table.insert(messages, each.message)
      end
      is_listed[each.message] = true
    end
  end
  if not all[2] then return list[1] end
  local joined = M.new(all[1].kind, "%s\n\n%d errors in all", table.concat(messages, "\n\n"), #all)
  for field, value in pairs(all[1]) do
    if joined[field] == nil then joined[field] = value end
  end
  joined.all = all
  return joined
end

--- Whether a value is one of kiln's errors.
---@param value any
---@return boolean
function M.is_error(value)
  return getmetatable(value) == Error
end

--- Raises a caught error again if it stands for Ctrl-C. luajit turns Ctrl-C into an error, raised
--- wherever the program happens to be, so code that catches errors must not swallow it.
---@param failure any what `pcall` caught
function M.pass_interrupt(failure)
  if type(failure) == "string" and failure:find "^[^\n]*interrupted!%f[\n%z]" then
    error(failure, 0)
  end
end

--- Says what a value is, for a message. Unlike `type`, it tells a list, a tensor and a buffer from
--- other tables, and an FFI number from other FFI values.
---@param value any
---@return string noun which can follow "a"
function M.type_of(value)
  local kind = type(value)
  if kind == "cdata" and tonumber(value) then
    if tostring(value):find "LL$" then return "64-bit integer" end
    return tostring(value):find "^cdata" and "number" or "complex number"
  end
  if kind ~= "table" then return kind end
  local class = getmetatable(value)
  local what = type(class) == "table" and rawget(class, "what")
  return what or (rawget(value, 1) ~= nil and "list" or kind)
end

--- Returns the edit distance between two words, where swapping two neighbours counts as one edit.
---@param a string
---@param b string
---@return integer
local function distance(a, b)
  local rows = { [0] = {} } -- rows[i][j] is the distance between a:sub(1, i) and b:sub(1, j).
  for j = 0, #b do
    rows[0][j] = j
  end
  for i = 1, #a do
    local row = { [0] = i }
    for j = 1, #b do
      local change = a:byte(i) == b:byte(j) and 0 or 1
      row[j] = math.min(rows[i - 1][j] + 1, row[j - 1] + 1, rows[i - 1][j - 1] + change)
      if i > 1 and j > 1 and a:sub(i - 1, i) == b:sub(j - 1, j):reverse() then
        row[j] = math.min(row[j], rows[i - 2][j - 2] + 1)
      end
    end
    rows[i] = row
  end
  return rows[#a][#b]
end

--- Returns a lower bound on the distance: each letter that the other word lacks takes an edit.
---@param a string
---@param b string
---@return integer
local function distance_at_least(a, b)
  local spare = {}
  local matched = 0
  for i = 1, #a do
    spare[a:byte(i)] = (spare[a:byte(i)] or 0) + 1
  end
  for i = 1, #b do
    local letter = b:byte(i)
    if (spare[letter] or 0) > 0 then
      spare[letter] = spare[letter] - 1
      matched = matched + 1
    end
  end
  return math.max(#a, #b) - matched
end

---@param names table a list of names, or a table keyed by them
---@return string[]
local function sorted(names)
  local list = {}
  for key, value in pairs(names) do
    local name = type(key) == "number" and value or key
    if name ~= true then list[#list + 1] = name end -- kiln.Fields may have [1] = true.
  end
  table.sort(list)
  return list
end

-- A word that is part of a name is a worse match than one typo, and a better match than two.
local SUBSTRING_DISTANCE = 1.5
local WORD_MAX = 100 -- The distance takes quadratic time.

--- Returns the name that a misspelt word is nearest to, or nil if none is near.
---@param wrong any the misspelt word
---@param names table a list of names, or a table keyed by them
---@param edits_max? number the most edits to allow; by default, fewer than half the word's length
---@return string?
function M.nearest(wrong, names, edits_max)
  local word = tostring(wrong):lower():sub(1, WORD_MAX)
  local least = edits_max and edits_max + 1 or math.max(2, #word / 2)
  local best
  for _, name in ipairs(sorted(names)) do
    local other = name:lower()
    local edits = math.huge
    if #word > 2 and name:find(word, 1, true) then
      edits = SUBSTRING_DISTANCE
    elseif math.abs(#word - #other) < least and distance_at_least(word, other) < least then
      edits = distance(word, other)
    end
    if edits < least then
      best = name
      least = edits
    end
  end
  return best
end

--- Returns a hint for a misspelt name: "did you mean ...?", or else a list of all the valid names.
---@param wrong any the misspelt name
---@param names table a list of the valid names, or a table keyed by them
---@return string
function M.suggest(wrong, names)
  local best = M.nearest(wrong, names)
  if best then return ("did you mean '%s'?"):format(best) end
  return "there are: " .. table.concat(sorted(names), ", ")
end

--- Raises the usage error for an unknown name, with a hint.
---@param lead string the start of the message, such as "there is no type"
---@param wrong any the unknown name
---@param names table as for `suggest`
---@return any never
function M.unknown(lead, wrong, names)
  return M.raise("usage", "%s '%s'; %s", lead, wrong, M.suggest(wrong, names))
end

--- The fields that a table may have. Each maps to the Lua types that its value may have, as in
--- "string or table", or else to "any" or `true`. If `[1]` is true, the table may also be a list.
---@alias kiln.Fields table<string|integer, any>

---@param subject string
---@param field any
---@param value any
---@param known kiln.Fields
---@return string? mistake
local function find_mistake_in_field(subject, field, value, known)
  local types = type(field) ~= "number" and known[field]
  if not types then
    return ("%s has no field '%s'; %s"):format(subject, field, M.suggest(field, known))
  end
  if type(types) ~= "string" or types == "any" or types:find(type(value), 1, true) then
    return nil
  end
  return ("%s: '%s' must be a %s, not a %s"):format(subject, field, types, M.type_of(value))
end

--- Looks for a field that a table should not have, or whose value has the wrong type.
---@param subject string what the message calls the table, such as "a launch"
---@param given any the table to check
---@param known kiln.Fields
---@return string? mistake a message, or nil if all is well
---@return any field the field at fault
function M.find_field_mistake(subject, given, known)
  if type(given) ~= "table" then
    return ("%s must be a table, not a %s"):format(subject, M.type_of(given))
  end
  for field, value in pairs(given) do
    -- Most fields take any value, and are passed without a call.
    if known[field] ~= true and not (type(field) == "number" and known[1] == true) then
      local mistake = find_mistake_in_field(subject, field, value, known)
      if mistake then return mistake, field end
    end
  end
  return nil
end

--- Raises a usage error for whatever `find_field_mistake` finds.
---@param subject string what the message calls the table, such as "a launch"
---@param given any the table to check
---@param known kiln.Fields
function M.check_fields(subject, given, known)
  local mistake = M.find_field_mistake(subject, given, known)
  if mistake then M.raise("usage", mistake) end
end

return M
