-- A step: fails if a source that is compiled where it is no longer holds what was submitted.
--
--   FILE        the source
--   COPY        its text at submit
local path, copy = ...

---@param name string
---@return string?
local function read(name)
  local file = io.open(name, "rb")
  return file and file:read "*a"
end

if read(path) ~= read(copy) then
  local reason = "A macro in it may name a file, so it must stay as it is until it is built."
  io.stderr:write(("error: %s has changed since it was submitted. %s\n"):format(path, reason))
  os.exit(1)
end
