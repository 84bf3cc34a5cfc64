-- A kernel whose candidates can be told to dawdle or misbehave, and tuning specs for it.
local kiln = require "kiln"

local M = {}

M.SOURCE = [[
  #if HOW == 1
  #error no such thing
  #endif
  if (HOW == 2) *(volatile int *)0 = 0;
  while (HOW == 3) usleep(1000);
  if (HOW == 4) _exit(0);
  for (int i = 0; i < (HOW == 5 ? n / 2 : HOW == 6 ? n + 1 : n); i++) y[i] = 2 * x[i % n];
  if (HOW == 7) x[0] += 1;
  if (NAP) usleep(NAP * 1000);]]

--- y = 2x, after a nap of NAP milliseconds.
function M.kernel(fields)
  local spec = {
    backend = "c",
    name = "double",
    header = "#include <unistd.h>",
    parameters = {
      "x",
      "y",
      "n",
      { "NAP", constant = true, default = 0 },
      { "HOW", constant = true, default = 0 },
    },
    source = M.SOURCE,
    group = false, -- Tests count compiles, and a winner that had company is compiled once more.
  }
  for field, value in pairs(fields or {}) do
    spec[field] = value
  end
  return kiln.jit(spec)
end

function M.reference(a)
  local x, y = a.x:pointer(), a.y:pointer()
  for i = 0, a.n - 1 do
    y[i] = 2 * x[i]
  end
end

--- Makes a tuning spec for a space of that kernel, with any other fields.
function M.spec(space, fields)
  local spec = {
    name = "doubling",
    arguments = {
      n = 64,
      x = { type = "fp32", shape = "n" },
      y = { type = "fp32", shape = "n", output = true },
    },
    reference = M.reference,
    candidates = { { kernel = M.kernel(), grid = 1, space = space } },
  }
  for field, value in pairs(fields or {}) do
    spec[field] = value or nil
  end
  return spec
end

function M.run(space, fields)
  return kiln.tune(M.spec(space, fields))
end

--- A field of each row, by the row's name.
function M.by_name(rows, field)
  local values = {}
  for _, row in ipairs(rows) do
    values[row.name] = row[field]
  end
  return values
end

return M
