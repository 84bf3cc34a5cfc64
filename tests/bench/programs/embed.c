/* A host that prints seconds, as JSON.
 *
 *   embed miss MEGABYTES   to submit its first miss, and from then until that has been built
 *   embed repeat SOURCE    to ask again for a loaded kernel, and to stat each of its inputs */
#include <kiln.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { ROUNDS = 3000, CPU_CACHES = 64 << 20 };

static const char INPUTS[] =
    "local origin = require('kiln.engine.artifacts').origin((...):wait())\n"
    "local lists = { present = {}, absent = {} }\n"
    "for _, fact in "
    "ipairs(require('kiln.base.core').decode(origin.source.store:dependencies(origin.source.record)"
    ")) "
    "do\n"
    "  local paths = fact[2] == 'a' and lists.absent or lists.present\n"
    "  paths[#paths + 1] = fact[1]:find '^/' and fact[1] or nil\n"
    "end\n"
    "return lists";

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static kiln_job *submit(kiln_engine *engine, const char *source) {
  kiln_request *request = kiln_request_new("cpp");
  kiln_request_set(request, "source", source);
  return kiln_submit(engine, request);
}

static void finish(kiln_job *job) {
  kiln_error *error = NULL;
  if (kiln_wait(job, KILN_FOREVER, &error) == KILN_OK) return;
  fprintf(stderr, "%s\n", error->message);
  exit(EXIT_FAILURE);
}

/* Writing a gigabyte leaves the CPU's caches cold, so an empty host's are made so too. */
static void chill(void) {
  volatile char *other = malloc(CPU_CACHES);
  for (size_t at = 0; at < CPU_CACHES; at += 64) other[at] = 1;
  free((void *)other);
}

/* A fork would also cost the host a fault for each page that it next writes. */
static void miss(kiln_engine *engine, size_t size) {
  volatile char *memory = malloc(size + 1);
  double writing[2];
  for (size_t at = 0; at <= size; at += 4096) memory[at] = 1;
  for (int round = 0; round < 2; round++) {
    double start = now();
    for (size_t at = 0; at <= size; at += 4096) memory[at]++;
    writing[round] = now() - start;
    if (round) break;
    chill();
    start = now();
    kiln_job *job = submit(engine, "int n;");
    double submitted = now();
    finish(job);
    printf("{\"submit\": %g, \"build\": %g, ", submitted - start, now() - start);
  }
  printf("\"before\": %g, \"after\": %g}\n", writing[0], writing[1]);
  free((void *)memory);
}

static double stat_all(const kiln_value *paths) {
  struct stat info;
  double start = now();
  for (size_t i = 0; i < paths->size; i++) lstat(paths->items[i].text, &info);
  return now() - start;
}

static void repeat(kiln_engine *engine, const char *source) {
  kiln_job *first = submit(engine, source);
  finish(first);
  kiln_symbol(first, "f", NULL);
  const kiln_value *lists =
      kiln_result(kiln_run(engine, INPUTS, &(kiln_value){.type = KILN_JOB, .job = first}, 1), NULL);
  const kiln_value *present = kiln_get(lists, "present"), *absent = kiln_get(lists, "absent");
  double asking = 0, found = 0, not_found = 0;
  for (int round = 0; round < ROUNDS; round++) {
    double start = now();
    kiln_job *job = submit(engine, source);
    finish(job);
    kiln_release(job);
    asking += now() - start;
    found += stat_all(present);
    not_found += stat_all(absent);
  }
  printf("{\"asking\": %g, \"present\": %g, \"bare\": %g, \"inputs\": %zu}\n", asking / ROUNDS,
         found / ROUNDS, (found + not_found) / ROUNDS, present->size + absent->size);
}

int main(int argc, char **argv) {
  kiln_engine *engine = kiln_open(NULL, NULL);
  if (!engine || argc != 3) return EXIT_FAILURE;
  if (strcmp(argv[1], "miss") == 0)
    miss(engine, strtoul(argv[2], NULL, 10) << 20);
  else
    repeat(engine, argv[2]);
  kiln_close(engine);
}
