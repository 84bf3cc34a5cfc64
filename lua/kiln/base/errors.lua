-- Errors are tables, so that callers can tell their kinds apart.
local M = {}

---@alias kiln.ErrorKind
---| "usage" # a mistake in a request, a setting or a call
---| "plugin" # a mistake in a backend
---| "compile" # the toolchain refused the source
---| "miss" # compiling is forbidden, and the cache lacks it
---| "toolchain" # a program could not be started
---| "timeout"
---| "killed"
---| "cancelled"
---| "cycle"
---| "limit"
---| "load"
---| "device" # a GPU or its driver is missing, or refused
---| "exception" # a C++ exception left a loaded function
---| "system"
---| "tune" # every candidate lost
---| "script" # to a host: a script raised an error of its own
---| "task" # from `kiln.wait`: a task raised an error of its own

---@class kiln.Error
---@field kind kiln.ErrorKind
---@field message string
---@field command? string repeats a failed build when pasted into a shell
---@field log? string what the toolchain printed
---@field reasons? string[] why it missed
---@field results? table from `kiln.wait`: what did succeed
---@field errors? table from `kiln.wait`: each failure, in its future's place
---@field rows? kiln.Row[] of a "tune" error: each candidate's
---@field cause? any of a "task" error: what was raised
local Error = {}

function Error:__tostring()
  return self.command and self.message .. "\nto repeat it: " .. self.command or self.message
end

function Error.__concat(left, right)
  return tostring(left) .. tostring(right)
end

---@param kind kiln.ErrorKind
---@param format string
---@return kiln.Error
function M.new(kind, format, ...)
  local message = select("#", ...) > 0 and format:format(...) or format
  return setmetatable({ kind = kind, message = message }, Error)
end

--- Raises an error of a kind, with a message as for `string.format`.
---@param kind kiln.ErrorKind
---@param format string
---@return any never
function M.raise(kind, format, ...)
  error(M.new(kind, format, ...))
end

---@param value any
---@return boolean
function M.is_error(value)
  return getmetatable(value) == Error
end

--- luajit turns Ctrl-C into an error, raised wherever the program is. Code that catches errors on
--- a task's or a listener's behalf calls this, so as not to swallow that one.
---@param failure any
function M.pass_interrupt(failure)
  if type(failure) == "string" and failure:find "^[^\n]*interrupted!%f[\n%z]" then
    error(failure, 0)
  end
end

--- Edits between two words, where swapping neighbours counts as one.
---@param a string
---@param b string
---@return integer
local function distance(a, b)
  local rows = {}
  for i = 0, #a do
    local row = { [0] = i }
    for j = 1, #b do
      local change = a:byte(i) == b:byte(j) and 0 or 1
      row[j] = i == 0 and j
        or math.min(rows[i - 1][j] + 1, row[j - 1] + 1, rows[i - 1][j - 1] + change)
      if i > 1 and j > 1 and a:sub(i - 1, i) == b:sub(j - 1, j):reverse() then
        row[j] = math.min(row[j], rows[i - 2][j - 2] + 1)
      end
    end
    rows[i] = row
  end
  return rows[#a][#b]
end

--- A quick bound on that: each letter that the other word cannot match takes an edit.
---@param a string
---@param b string
---@return integer
local function distance_at_least(a, b)
  local spare, matched = {}, 0
  for i = 1, #a do
    spare[a:byte(i)] = (spare[a:byte(i)] or 0) + 1
  end
  for i = 1, #b do
    local letter = b:byte(i)
    if (spare[letter] or 0) > 0 then
      spare[letter], matched = spare[letter] - 1, matched + 1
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
    if name ~= true then list[#list + 1] = name end -- See kiln.Fields.
  end
  table.sort(list)
  return list
end

--- The one of `names` that `wrong` is fewest edits from, if that is within reason.
---@param wrong any
---@param names table
---@param edits_max? number
---@return string?
function M.nearest(wrong, names, edits_max)
  local word = tostring(wrong):lower():sub(1, 100)
  local best, least = nil, edits_max and edits_max + 1 or math.max(2, #word / 2)
  for _, name in ipairs(sorted(names)) do
    local other = name:lower()
    local may_be_near = math.abs(#word - #other) < least and distance_at_least(word, other) < least
    local edits = #word > 2 and name:find(word, 1, true) and 1.5
      or may_be_near and distance(word, other)
    if edits and edits < least then
      best, least = name, edits
    end
  end
  return best
end

--- What to tell someone who wrote `wrong` for one of `names`: the nearest, or else all.
---@param wrong any
---@param names table
---@return string
function M.suggest(wrong, names)
  local best = M.nearest(wrong, names)
  return best and ("did you mean '%s'?"):format(best)
    or "there are: " .. table.concat(sorted(names), ", ")
end

--- Raises the error for a name that is not one of `names`.
---@param lead string such as "there is no type"
---@param wrong any
---@param names table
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
  local is_item = type(field) == "number"
  if is_item and known[1] == true then return nil end
  local types = not is_item and known[field]
  if not types then
    return ("%s has no field '%s'; %s"):format(subject, field, M.suggest(field, known))
  end
  if type(types) ~= "string" or types == "any" or types:find(type(value), 1, true) then
    return nil
  end
  return ("%s: '%s' must be a %s, not a %s"):format(subject, field, types, type(value))
end

--- Looks for a field that a table should not have, or whose value has the wrong type.
---@param subject string what the message calls the table, such as "a launch"
---@param given any the table to check
---@param known kiln.Fields
---@return string? mistake a message, or nil if all is well
---@return any field the field at fault
function M.find_field_mistake(subject, given, known)
  if type(given) ~= "table" then
    return ("%s must be a table, not a %s"):format(subject, type(given))
  end
  for field, value in pairs(given) do
    local mistake = known[field] ~= true and find_mistake_in_field(subject, field, value, known)
    if mistake then return mistake, field end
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
