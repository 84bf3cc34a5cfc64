-- soak SEED FOLDER: asks for random kernels until it is killed, printing a letter for each result.
-- Each kernel adds a number from a header, which this process alone edits.
local kiln = require "kiln"

local KERNELS, SHARED = 60, 0.7
local header = arg[2] .. "/offset.h"
local offset

local function edit()
  offset = math.random(3)
  local file = assert(io.open(header, "w"))
  file:write("#define OFFSET ", offset, "\n")
  file:close()
end

local function request(number, is_shared)
  return {
    source = (is_shared and "#define OFFSET 0" or '#include "offset.h"')
      .. ("\nint value(void) { return %d + OFFSET; }"):format(number * 10),
    include_dirs = not is_shared and { arg[2] } or nil,
    functions = { value = "int (void)" },
  }
end

--- Injected faults may fail a request, but never as the source's fault, or as something else.
local function names_a_fault(failure)
  local function says(kind, words)
    return failure.kind == kind and failure.message:find(words, 1, true)
  end
  return failure.kind == "killed"
    or says("system", "No space left")
    or says("system", "keeps dying")
    or says("load", "file too short")
end

math.randomseed(tonumber(arg[1]))
kiln.on("warning", function() end)
io.stdout:setvbuf "no"
edit()
while true do
  local is_shared = math.random() < SHARED
  local number = math.random(is_shared and KERNELS or 2)
  if math.random() < 0.1 then edit() end
  local ok, result = pcall(kiln.load, "c", request(number, is_shared))
  if ok then
    io.write(result.value() == number * 10 + (is_shared and 0 or offset) and "." or "W")
    kiln.close(result)
  else
    local is_honest = names_a_fault(result)
    io.write(is_honest and "e" or "W")
    io.stderr:write(is_honest and "" or tostring(result) .. "\n")
  end
end
