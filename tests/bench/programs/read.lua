-- Reads a whole file. It loads no module, so that a program's time and memory stay its own.
return function(path)
  local file = assert(io.open(path, "rb"))
  local text = file:read "*a"
  file:close()
  return text
end
