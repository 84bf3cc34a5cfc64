/* Goes through COUNT different kernels, and prints its mappings and resident kilobytes after a
 * fifth of them, and at the end. One library is compiled, and its constant patched for each. */
#include <kiln.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BATCH = 50, MARK = 0x1badcafe };

static const char BACKEND[] =
    "local kiln, ffi = require 'kiln', require 'ffi'\n"
    "local function bytes(n) return ffi.string(ffi.new('int[1]', n), 4) end\n"
    "local source = ('volatile const int n = %d; int value(void) { return n; }'):format(...)\n"
    "local image = io.open(kiln.build('c', { source = source }):path()):read '*a'\n"
    "local at = image:find(bytes(...), 1, true)\n"
    "kiln.backend { name = 'patched', options = { n = { type = 'number' } },\n"
    "  plan = function(request)\n"
    "    local patched = image:sub(1, at - 1) .. bytes(request.n) .. image:sub(at + 4)\n"
    "    return { files = { ['kernel.so'] = patched }, steps = {}, outputs = { 'kernel.so' } }\n"
    "  end,\n"
    "  load = function(artifact) return kiln.library(artifact:path()) end }";

static void report(void) {
  char line[4096];
  long mappings = 0, resident = 0;
  FILE *maps = fopen("/proc/self/smaps", "re");
  while (maps && fgets(line, sizeof line, maps)) {
    mappings += strncmp(line, "Size:", 5) == 0;
    if (strncmp(line, "Anonymous:", 10) == 0) resident += strtol(line + 10, NULL, 10);
  }
  if (maps) fclose(maps);
  printf("%ld %ld\n", mappings, resident);
}

static bool serve_batch(kiln_engine *engine, int first) {
  kiln_job *jobs[BATCH];
  for (int i = 0; i < BATCH; i++) {
    kiln_request *request = kiln_request_new("patched");
    kiln_request_put(request, "n", &(kiln_value){.type = KILN_INTEGER, .integer = first + i});
    jobs[i] = kiln_load(engine, request);
  }
  for (int i = 0; i < BATCH; i++) {
    kiln_error *error = NULL;
    int (*value)(void) = (int (*)(void))kiln_symbol(jobs[i], "value", &error);
    if (!value) fprintf(stderr, "%s\n", error->message);
    if (!value || value() != first + i) return false;
    kiln_release(jobs[i]);
  }
  return true;
}

int main(int argc, char **argv) {
  int batches = argc > 1 ? (int)strtol(argv[1], NULL, 10) / BATCH : 0;
  kiln_engine *engine = kiln_open((const char *[]){"max_entries=500", NULL}, NULL);
  kiln_value mark = {.type = KILN_INTEGER, .integer = MARK};
  bool ok = kiln_result(kiln_run(engine, BACKEND, &mark, 1), NULL);
  for (int batch = 1; ok && batch <= batches; batch++) {
    ok = serve_batch(engine, batch * BATCH);
    if (batch != batches / 5 && batch != batches) continue;
    kiln_result(kiln_run(engine, "", NULL, 0), NULL); /* The releases come before this. */
    report();
  }
  kiln_close(engine);
  return !ok;
}
