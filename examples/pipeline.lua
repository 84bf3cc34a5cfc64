-- A two-stage pipeline: build a generator, run it, and compile what it writes. The last generator
-- differs from the first but writes the same, so its kernel is not compiled again.
local kiln = require "kiln"

local GENERATOR = [[
#include <stdio.h>
int main(void) {
  printf("int total(void) { return 0");
  for (int i = 1; i <= 10; i++) printf(" + %d", TERM);
  printf("; }\n");
}
]]

local function total(term)
  local generator = { source = GENERATOR, defines = { TERM = term }, output = "executable" }
  local generated = kiln.build("command", {
    files = { generator = kiln.submit("c", generator) },
    steps = { { "./generator", stdout = "total.c" } },
    outputs = { "total.c" },
  })
  local source = kiln.files.read(generated:path())
  return kiln.build("c", { source = source, functions = { total = "int (void)" } })
end

local function show(term, kernel)
  print(("the sum of %s is %d (%s)"):format(term, kernel:load().total(), kernel.outcome))
end

local squares, cubes = kiln.task(total, "i * i"), kiln.task(total, "i * i * i")
show("i * i", squares:wait())
show("i * i * i", cubes:wait())
show("i * (i - 1) + i", total "i * (i - 1) + i")
