/* host INPUT: times an operation from C, and prints its seconds and the peak of memory.
 *
 * Requests, launches and calls of a loaded function use kiln.h's own functions. The others have
 * none, so their functions in operations.lua are called through kiln_call. */
#include <kiln.h>

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { BATCHES = 5, MOST_REQUESTS = 100 };
static const double BATCH_SECONDS = 0.01;

static const char READ_INPUT[] = "return (require('dkjson').decode(io.open((...)):read '*a'))";
static const char PREPARE[] =
    "local input, text = ...\n"
    "local operation = require('bench.interfaces.operations')[input.operation]\n"
    "local action, arguments, bound = operation(input, text)\n"
    "return { action = action, bound = bound, arguments = function() return arguments end,\n"
    "  launch = function() return bound and { arguments = bound.arguments, block = bound.block } "
    "end }";

#define PAIR float *, int
#define FIVE(...) __VA_ARGS__, __VA_ARGS__, __VA_ARGS__, __VA_ARGS__, __VA_ARGS__

static kiln_engine *engine;
static kiln_error *error;
static const kiln_value *input, *arguments;
static kiln_value text;
static kiln_job *script;
static kiln_launcher *launcher;
static kiln_launch_options options_of_launch = {.grid = {1, 1, 1}};
static void *function;
static float memory[1];

static void check(bool is_right, const char *what) {
  if (is_right) return;
  fprintf(stderr, "%s: %s\n", what, error ? error->message : "it is wrong");
  exit(EXIT_FAILURE);
}

static const kiln_value *result_of(kiln_job *job) {
  const kiln_value *result = kiln_result(job, &error);
  check(result, "a job");
  return result;
}

static kiln_job *submit(const kiln_value *options) {
  kiln_request *request = kiln_request_new(kiln_get(input, "backend")->text);
  for (size_t i = 0; i < options->size; i++)
    kiln_request_put(request, options->items[2 * i].text, &options->items[2 * i + 1]);
  if (text.size) kiln_request_put(request, "source", &text);
  return kiln_submit(engine, request);
}

static void make_requests(void) {
  const kiln_value *requests = kiln_get(input, "requests");
  const kiln_value *symbol = kiln_get(input, "symbol");
  kiln_job *jobs[MOST_REQUESTS];
  check(requests->size <= MOST_REQUESTS, "the number of requests");
  for (size_t i = 0; i < requests->size; i++) jobs[i] = submit(&requests->items[i]);
  for (size_t i = 0; i < requests->size; i++) {
    const char *outcome = kiln_get(result_of(jobs[i]), "outcome")->text;
    bool is_expected = strcmp(outcome, kiln_get(input, "outcome")->text) == 0;
    check(is_expected || kiln_get(input, "is_priming")->integer, outcome);
    if (symbol->size) check(kiln_symbol(jobs[i], symbol->text, &error), "a symbol");
    kiln_release(jobs[i]);
  }
}

static void call_with_one_pair(void) {
  ((float (*)(PAIR))function)(memory, 3);
}

static void call_with_ten_pairs(void) {
  ((float (*)(FIVE(PAIR, PAIR)))function)(FIVE(memory, 3, memory, 3));
}

static void call_script(void) {
  kiln_job *call = kiln_call(script, "action", arguments->items, arguments->size);
  result_of(call);
  kiln_release(call);
}

static void launch(void) {
  bool ok = kiln_launch(launcher, &options_of_launch, arguments->items, arguments->size, &error);
  check(ok, "a launch");
}

static void read_text(const char *path) {
  FILE *file = fopen(path, "rb");
  check(file && fseek(file, 0, SEEK_END) == 0, path);
  size_t size = (size_t)ftell(file);
  char *content = malloc(size);
  rewind(file);
  check(content && fread(content, 1, size, file) == size, path);
  fclose(file);
  text = (kiln_value){.type = KILN_TEXT, .text = content, .size = size};
}

typedef void action(void);

static action *prepare(void) {
  const char *operation = kiln_get(input, "operation")->text;
  if (kiln_get(input, "warm_up")->size) {
    kiln_request *request = kiln_request_new("c");
    kiln_request_put(request, "source", kiln_get(input, "warm_up"));
    result_of(kiln_load(engine, request));
  }
  if (strcmp(operation, "request") == 0) return make_requests;
  if (strcmp(operation, "call") == 0) {
    function = kiln_symbol(submit(kiln_get(input, "requests")->items), "first", &error);
    check(function, "a symbol");
    return kiln_get(input, "pairs")->integer == 1 ? call_with_one_pair : call_with_ten_pairs;
  }
  script = kiln_run(engine, PREPARE, (kiln_value[]){*input, text}, 2);
  const kiln_value *bound = result_of(kiln_call(script, "launch", NULL, 0));
  if (bound->type == KILN_NIL) {
    arguments = result_of(kiln_call(script, "arguments", NULL, 0));
    return call_script;
  }
  launcher = kiln_bind(script, "bound.kernel", &error);
  check(launcher, "a kernel");
  arguments = kiln_get(bound, "arguments");
  for (int i = 0; i < 3; i++)
    options_of_launch.block[i] = (uint32_t)kiln_get(bound, "block")->integer;
  return launch;
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static double time_of(action *act, long count) {
  double start = now();
  for (long i = 0; i < count; i++) act();
  return now() - start;
}

static double quickest(action *act) {
  long count = 1;
  double best = INFINITY;
  act();
  while (time_of(act, count) < BATCH_SECONDS) count *= 2;
  for (int i = 0; i < BATCHES; i++) best = fmin(best, time_of(act, count) / (double)count);
  return best;
}

static long peak_of_memory(void) {
  FILE *status = fopen("/proc/self/status", "r");
  char line[256];
  check(status, "/proc/self/status");
  while (fgets(line, sizeof line, status) && strncmp(line, "VmHWM:", 6) != 0) continue;
  fclose(status);
  return strtol(line + 6, NULL, 10) * 1024;
}

int main(int argc, char **argv) {
  check(argc == 2, "the command line");
  engine = kiln_open(NULL, &error);
  check(engine, "kiln_open");
  kiln_value path = {.type = KILN_TEXT, .text = argv[1], .size = strlen(argv[1])};
  input = result_of(kiln_run(engine, READ_INPUT, &path, 1));
  if (kiln_get(input, "text")->size) read_text(kiln_get(input, "text")->text);
  action *act = prepare();
  double seconds = kiln_get(input, "once")->integer ? time_of(act, 1) : quickest(act);
  printf("{\"seconds\": %g, \"peak\": %ld}\n", seconds, peak_of_memory());
  kiln_close(engine);
}
