-- This example is a pipeline: it builds a generator, runs it, and compiles what it writes. The last
-- generator differs from the first but writes the same source, so its kernel is a cache hit.
local kiln = require "kiln"

local GENERATOR = [[
#include <stdio.h>
int main(void) {
  printf("int total(void) { return 0");
  for (int i = 1; i <= 10; i++) printf(" + %d", TERM);
  printf("; }\n");
}
]]

--- Builds a kernel that returns the sum of a C expression, for i from 1 to 10.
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

-- As tasks, the two pipelines run side by side.
local squares = kiln.task(total, "i * i")
local cubes = kiln.task(total, "i * i * i")
show("i * i", squares:wait())
show("i * i * i", cubes:wait())
show("i * (i - 1) + i", total "i * (i - 1) + i")
