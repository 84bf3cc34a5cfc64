-- Finds the symbols that a compiler gave to a request's kernels.
local M = {}

--- Reads the symbols that a run-time compiler gave to the kernels, by name. rtc_worker.lua writes
--- them in its second output, as a line "SYMBOL NAME" for each.
---@param artifact kiln.Artifact
---@return table<string, string>
function M.lowered_names(artifact)
  local symbols = {}
  if artifact:outputs()[2] ~= "names" then return symbols end
  for symbol, name in artifact:read("names"):gmatch "(%S+) ([^\n]*)" do
    symbols[name] = symbol
  end
  return symbols
end

--- Finds a kernel's mangled symbol in a binary, or else gives its unqualified name. This works only
--- for a plain C++ name, with no template arguments.
---@param name string
---@param binary string
---@return string
function M.find_symbol(name, binary)
  local path = name:gsub("^::", "")
  local mangled = path:gsub("([^:]+):*", function(part)
    return #part .. part:gsub("%p", "%%%0")
  end)
  local pattern = path:find "::" and "_ZN" .. mangled .. "E" or "_ZL?" .. mangled
  return binary:match(pattern .. "[%w_]*") or path:match "[^:]*$"
end

--- Tells whether PTX, or an AMD code object, has a kernel with a certain symbol.
---@param binary string
---@param symbol string
---@return integer?
function M.has_entry(binary, symbol)
  return binary:find(".entry " .. symbol .. "(", 1, true)
    or binary:find("\0" .. symbol .. ".kd\0", 1, true)
end

--- Gives the symbol of each kernel that an artifact has, by the kernel's name.
---@param artifact kiln.Artifact
---@param names string[] those in the request's `functions`, sorted
---@return table<string, string>
function M.read(artifact, names)
  local lowered = M.lowered_names(artifact)
  local symbols = {}
  for _, name in ipairs(names) do
    symbols[name] = lowered[name] or M.find_symbol(name, artifact.log .. artifact:read())
  end
  return symbols
end

return M
