-- A step that fails if a source has changed since it was submitted. A source that is compiled in
-- place, and not from a staged copy, would otherwise give the result of a later edit.
--
--   unchanged.lua FILE COPY     where COPY holds the text that FILE had when it was submitted
local path, copy = ...

---@param name string
---@return string?
local function read(name)
  local file = io.open(name, "rb")
  return file and (file:read("*a"):gsub("^\239\187\191", "")) -- The copy has no byte-order mark.
end

if read(path) ~= read(copy) then
  local reason = "A macro in it may name a file, so it must stay as it is until it is built."
  io.stderr:write(("error: %s has changed since it was submitted. %s\n"):format(path, reason))
  os.exit(1)
end
