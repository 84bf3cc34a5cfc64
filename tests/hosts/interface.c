/* These hosts exercise each part of kiln.h. */
#include "host.h"

#include <dlpack/dlpack.h>
#include <poll.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

SCENARIO(builds_loads_and_then_hits) {
  for (int round = 0; round < 2; round++) {
    kiln_engine *engine = open_engine();
    kiln_request *request = kiln_request_new("cpp");
    kiln_request_set(request, "source", "extern \"C\" int value() { return A + B; }");
    kiln_request_add(request, "flags", "-DA=40");
    kiln_request_add(request, "defines", "B=2");
    kiln_request_set(request, "openmp", "false");
    kiln_request_set(request, "timeout", "60");
    kiln_job *job = kiln_submit(engine, request);
    CHECK(kiln_wait(job, KILN_FOREVER, &error) == KILN_OK);
    const kiln_value *result = kiln_result(job, &error);
    CHECK(is_text(kiln_get(result, "outcome"), round ? "cached" : "compiled"));
    CHECK(is_text(kiln_get(result, "outputs")->items, "kernel.so"));
    CHECK(kiln_get(result, "nothing")->type == KILN_NIL && result == kiln_result(job, NULL));
    size_t size;
    struct stat info;
    CHECK(memcmp(kiln_bytes(job, NULL, &size, &error), "\177ELF", 4) == 0);
    CHECK(stat(kiln_path(job, "kernel.so", &error), &info) == 0 && (size_t)info.st_size == size);
    CHECK(!kiln_path(job, "kernel.o", &error) && failed_with("usage", "did you mean 'kernel.so'"));
    CHECK(!kiln_symbol(job, "absent", &error) && failed_with("load", "no function 'absent'"));
    CHECK(value_of(job) == 42);
    kiln_close(engine);
  }
}

SCENARIO(shows_a_plan_and_builds_only_when_allowed) {
  kiln_engine *engine = open_engine();
  const kiln_value *plan = kiln_result(kiln_plan(engine, constant(7)), &error);
  CHECK(kiln_get(plan, "cached")->type == KILN_BOOLEAN && !kiln_get(plan, "cached")->integer);
  const char *command = kiln_get(plan, "commands")->items->text;
  CHECK(strstr(command, "gcc") && strstr(kiln_get(plan, "text")->text, command));
  CHECK(fails_with(kiln_plan(engine, kiln_request_new("cp")), "usage", "no backend 'cp'"));
  kiln_request *request = constant(7);
  kiln_request_set(request, "only_if_cached", "true");
  CHECK(fails_with(kiln_submit(engine, request), "miss", "only_if_cached"));
  CHECK(is_text(kiln_commands(kiln_submit(engine, constant(7)), &error)->items, command));
  request = constant(7);
  kiln_request_set(request, "only_if_cached", "true");
  CHECK(value_of(kiln_submit(engine, request)) == 7);
  kiln_close(engine);
}

SCENARIO(verifies_an_output_each_time_that_its_path_is_taken) {
  kiln_engine *engine = open_engine();
  kiln_job *job = submit_shell(engine, "echo sound > out");
  const char *path = kiln_path(job, "out", &error);
  FILE *file = path && chmod(path, 0600) == 0 ? fopen(path, "r+") : NULL;
  CHECK(file && fputc('r', file) == 'r' && fclose(file) == 0);
  CHECK(kiln_path(job, "out", &error) == path && count_lines(path, "sound") == 1);
  kiln_close(engine);
}

static kiln_job *with_option(kiln_engine *engine, const char *option, const char *text) {
  kiln_request *request = constant(1);
  kiln_request_set(request, option, text);
  return kiln_submit(engine, request);
}

SCENARIO(reports_each_mistake) {
  CHECK(!kiln_open((const char *[]){"job=2", NULL}, &error) && failed_with("usage", "'jobs'"));
  CHECK(!kiln_open((const char *[]){"jobs", NULL}, &error) && failed_with("usage", "jobs=4"));
  kiln_engine *engine = open_engine();
  CHECK(fails_with(with_option(engine, "flag", "-g"), "usage", "did you mean 'flags'"));
  CHECK(fails_with(with_option(engine, "timeout", "soon"), "usage", "must be a number"));
  CHECK(fails_with(with_option(engine, "source", NULL), "usage", "is NULL"));
  CHECK(fails_with(kiln_submit(engine, kiln_request_new("cp")), "usage", "no backend 'cp'"));
  CHECK(fails_with(kiln_submit(engine, NULL), "system", "memory"));
  CHECK(fails_with(kiln_run(engine, "oops(", NULL, 0), "script", "script:1"));
  CHECK(fails_with(kiln_run(engine, "error('mine')", NULL, 0), "script", "script:1: mine"));
  CHECK(fails_with(kiln_run(engine, "error()", NULL, 0), "script", ""));
  CHECK(fails_with(kiln_run(engine, "error(false)", NULL, 0), "script", "false"));
  CHECK(fails_with(kiln_run(engine, "os.exit(3)", NULL, 0), "script", "may not end its host"));
  kiln_value pair[] = {{.type = KILN_NIL}, INTEGER(1)};
  kiln_value keyless = {.type = KILN_TABLE, .size = 1, .items = pair};
  CHECK(fails_with(kiln_run(engine, "", &keyless, 1), "usage", "key is nil or NaN"));
  kiln_value loop[2] = {{.type = KILN_LIST, .size = 2, .items = loop}};
  loop[1] = loop[0];
  CHECK(fails_with(kiln_run(engine, "", loop, 1), "usage", "holds itself"));
  kiln_job *job = with_option(engine, "source", "oops");
  CHECK(!kiln_symbol(job, "value", &error) && strstr(error->log, "kernel.c:1"));
  CHECK(count_lines(error->command + strlen("sh "), "gcc") && failed_with("compile", "error"));
  CHECK(fails_with(kiln_call(job, NULL, NULL, 0), "compile", "error"));
  kiln_request_free(constant(1));
  kiln_close(engine);
}

SCENARIO(feeds_one_job_to_another) {
  kiln_engine *engine = open_engine(), *other = open_engine();
  kiln_job *object = with_option(engine, "output", "object");
  for (int i = 0; i < 2; i++) {
    kiln_request *request = kiln_request_new("c");
    kiln_request_put(request, "objects", &(kiln_value){.type = KILN_JOB, .job = object});
    kiln_job *job = kiln_submit(i ? other : engine, request);
    CHECK(i ? fails_with(job, "usage", "another engine's") : value_of(job) == 1);
  }
  kiln_close(other);
  kiln_close(engine);
}

SCENARIO(finds_plugins_in_a_folder) {
  FILE *file = fopen("echo.lua", "we");
  fputs("return { name = 'echo', options = { text = { type = 'string' } }, plan = function(request)"
        "  return { files = { out = request.text }, steps = {}, outputs = { 'out' } } end }",
        file);
  fclose(file);
  kiln_engine *engine = kiln_open((const char *[]){"plugin_path=.", NULL}, &error);
  kiln_request *request = kiln_request_new("echo");
  kiln_request_put(request, "text", &(kiln_value){.type = KILN_TEXT, .size = 3, .text = "a\0b"});
  size_t size;
  const void *bytes = kiln_bytes(kiln_submit(engine, request), "out", &size, &error);
  CHECK(bytes && size == 3 && memcmp(bytes, "a\0b", 3) == 0);
  CHECK(fails_with(kiln_run(engine, "require 'echo'", NULL, 0), "script", "not found"));
  kiln_close(engine);
}

SCENARIO(passes_values_to_scripts_and_back) {
  kiln_engine *engine = open_engine();
  kiln_value pair[] = {TEXT("half"), {.type = KILN_NUMBER, .number = 0.5}};
  kiln_value given[] = {INTEGER(INT64_MAX),
                        {.type = KILN_NIL},
                        {.type = KILN_TABLE, .size = 1, .items = pair},
                        {.type = KILN_POINTER, .pointer = pair},
                        {.type = KILN_JOB, .job = kiln_submit(engine, constant(1))},
                        {.type = KILN_BOOLEAN}};
  const char *script =
      "local wide, none, map, pointer, future, no = ...\n"
      "assert(none == nil and no == false)\n"
      "return { wide - 1, map, map.half * 4, pointer, future:wait(), true, print }";
  const kiln_value *list = kiln_result(kiln_run(engine, script, given, 6), &error);
  CHECK(list && list->type == KILN_LIST && list->size == 7);
  const kiln_value *items = list->items;
  CHECK(items[0].integer == INT64_MAX - 1 && kiln_get(&items[1], "half")->number == 0.5);
  CHECK(items[2].type == KILN_INTEGER && items[2].integer == 2 && items[2].number == 2);
  CHECK(items[3].pointer == pair && is_text(kiln_get(&items[4], "outcome"), "compiled"));
  CHECK(items[5].type == KILN_BOOLEAN && items[5].integer && items[6].type == KILN_NIL);
  kiln_close(engine);
}

SCENARIO(gets_keys_in_order_and_an_error_for_what_is_not_data) {
  kiln_engine *engine = open_engine();
  const char *script = "return { b = 1, ab = 2, a = 3, [2] = { 5, [3] = 6 }, [true] = {} }";
  const kiln_value *table = kiln_result(kiln_run(engine, script, NULL, 0), &error);
  CHECK(table && table->type == KILN_TABLE && table->size == 5);
  const kiln_value *items = table->items;
  CHECK(items[0].type == KILN_BOOLEAN && items[1].type == KILN_LIST && items[1].size == 0);
  CHECK(items[2].integer == 2 && items[3].type == KILN_TABLE && items[3].size == 2);
  CHECK(is_text(&items[4], "a") && is_text(&items[6], "ab") && is_text(&items[8], "b"));
  CHECK(!kiln_result(kiln_run(engine, "return { { [print] = 1 } }", NULL, 0), &error));
  CHECK(failed_with("usage", "a function for a key"));
  CHECK(!kiln_result(kiln_run(engine, "local t = {}; t.t = t; return t", NULL, 0), &error));
  CHECK(failed_with("limit", "holds itself"));
  kiln_close(engine);
}

SCENARIO(keeps_a_text_until_its_job_is_released) {
  kiln_engine *engine = open_engine();
  const kiln_value *text = kiln_result(kiln_run(engine, "return ('ab'):rep(1e6)", NULL, 0), &error);
  const char *script = "collectgarbage(); collectgarbage(); return ('cd'):rep(1e6)";
  CHECK(kiln_result(kiln_run(engine, script, NULL, 0), &error));
  CHECK(text && text->size == 2000000 && strspn(text->text, "ab") == strlen(text->text));
  kiln_close(engine);
}

/* Returns how many times this thread has called write. */
static long count_writes(void) {
  char counts[512] = "";
  FILE *file = fopen("/proc/thread-self/io", "r");
  CHECK(file && fread(counts, 1, sizeof counts - 1, file) && fclose(file) == 0);
  return strtol(strstr(counts, "syscw:") + strlen("syscw:"), NULL, 10);
}

enum { CALLS = 2000 };

static void make_many_calls(kiln_engine *engine) {
  kiln_job *script = kiln_run(engine, "return function(x) return x + 1 end", NULL, 0);
  for (int i = 0; i < CALLS; i++) {
    kiln_job *call = kiln_call(script, NULL, &INTEGER(i), 1);
    CHECK(kiln_result(call, &error)->integer == i + 1);
    kiln_release(call);
  }
}

SCENARIO(does_not_wake_the_engines_thread_for_each_call) {
  kiln_engine *engine = open_engine();
  kiln_release(kiln_run(engine, "return {}", NULL, 0)); /* This sets a timer, for a collection. */
  long before = count_writes();
  make_many_calls(engine);
  CHECK(count_writes() - before < CALLS / 10);
  kiln_close(engine);
}

static void *wait_without_being_woken(void *job) {
  struct rusage usage;
  touch("waiting");
  CHECK(kiln_wait(job, 600, &error) == KILN_OK);
  CHECK(getrusage(RUSAGE_THREAD, &usage) == 0 && usage.ru_nvcsw < CALLS / 10);
  return NULL;
}

SCENARIO(does_not_wake_a_thread_for_the_jobs_of_others) {
  kiln_engine *engine = open_engine();
  kiln_job *slow = submit_shell(engine, "until [ -e \"$0/go\" ]; do sleep 0.01; done; touch out");
  pthread_t waiter;
  pthread_create(&waiter, NULL, wait_without_being_woken, slow);
  await_file("waiting");
  make_many_calls(engine);
  touch("go");
  pthread_join(waiter, NULL);
  kiln_close(engine);
}

SCENARIO(passes_whole_floats_and_unsigned_integers_as_what_they_are) {
  kiln_engine *engine = open_engine();
  kiln_value given[] = {{.type = KILN_FLOAT, .number = 2},
                        {.type = KILN_FLOAT, .number = 3, .size = 4},
                        {.type = KILN_UNSIGNED, .integer = -1}};
  const char *script = "local ffi, wide, narrow, most = require 'ffi', ...\n"
                       "assert(ffi.istype('double', wide) and ffi.istype('float', narrow))\n"
                       "return tonumber(wide) * tonumber(narrow) .. ' ' .. tostring(most)";
  const kiln_value *result = kiln_result(kiln_run(engine, script, given, 3), &error);
  CHECK(is_text(result, "6 18446744073709551615ULL"));
  kiln_close(engine);
}

SCENARIO(calls_what_is_loaded_or_returned) {
  kiln_engine *engine = open_engine();
  kiln_request *request = constant(7);
  kiln_request_add(request, "functions", "value=int (void)");
  kiln_job *library = kiln_load(engine, request);
  CHECK(kiln_result(kiln_call(library, "value", NULL, 0), &error)->integer == 7);
  const char *script = "local kernel = require('kiln').jit { backend = 'c', name = 'twice',\n"
                       "  parameters = { 'x' }, source = 'x[program_id(0)] *= 2;' }\n"
                       "return { run = function(self, x) kernel[x.shape[1]](x) end }";
  float numbers[] = {1, 2, 3};
  DLTensor tensor = {numbers, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, (int64_t[]){2}, NULL, 4};
  kiln_value argument = {.type = KILN_TENSOR, .pointer = &tensor};
  kiln_job *object = kiln_run(engine, script, NULL, 0);
  CHECK(kiln_wait(kiln_call(object, ":run", &argument, 1), KILN_FOREVER, &error) == KILN_OK);
  CHECK(numbers[0] == 1 && numbers[2] == 6);
  kiln_job *known = kiln_call(object, ":run", &argument, 1);
  CHECK(kiln_wait(known, 0, &error) == KILN_OK && numbers[2] == 12);
  argument.integer = 1;
  CHECK(fails_with(kiln_call(object, ":run", &argument, 1), "compile", "read-only"));
  CHECK(fails_with(kiln_call(object, "a.b", NULL, 0), "usage", "no member 'a.b'"));
  kiln_close(engine);
}

static void add_up(void *engine, const kiln_value *arguments, size_t count, kiln_reply *reply) {
  int64_t sum = 0;
  for (size_t i = 0; i < count; i++) sum += arguments[i].integer;
  kiln_job *job = kiln_submit(engine, constant(1));
  CHECK(fails_with(kiln_call(job, NULL, NULL, 0), "usage", "callback cannot wait"));
  CHECK(fails_with(job, "usage", "callback cannot wait"));
  if (count)
    kiln_return(reply, &INTEGER(sum));
  else
    kiln_raise(reply, "nothing to add");
}

SCENARIO(gives_scripts_the_hosts_functions) {
  kiln_engine *engine = open_engine();
  CHECK(kiln_define(engine, "sum", add_up, engine, &error));
  kiln_job *job = kiln_run(engine, "return require('kiln').host.sum(1, 2, ...)", &INTEGER(3), 1);
  CHECK(kiln_result(job, &error)->integer == 6);
  job = kiln_run(engine, "\nrequire('kiln').host.sum()", NULL, 0);
  CHECK(fails_with(job, "script", "script:2: nothing to add"));
  kiln_close(engine);
}

static char story[256];
static pthread_t loader;

static void note(void *field, const kiln_value *details, size_t count, kiln_reply *reply) {
  size_t used = strlen(story);
  (void)reply;
  CHECK(count == 1);
  snprintf(story + used, sizeof story - used, "%.12s,", kiln_get(details, field)->text);
  loader = pthread_self();
}

SCENARIO(tells_of_events_and_loads_on_its_own_thread) {
  setenv("KILN_JOBZ", "1", 1);
  kiln_engine *engine = open_engine();
  CHECK(kiln_on(engine, "warning", note, "message", &error));
  CHECK(kiln_on(engine, "compile", note, "outcome", &error));
  CHECK(kiln_on(engine, "load", note, "backend", &error));
  CHECK(!kiln_on(engine, "hti", note, NULL, &error) && failed_with("usage", "'hit'"));
  kiln_job *job = kiln_load(engine, constant(1));
  CHECK(kiln_wait(job, 60, &error) == KILN_OK && !pthread_equal(loader, pthread_self()));
  CHECK(value_of(job) == 1 && strcmp(story, "KILN_JOBZ is,compiled,c,") == 0);
  kiln_close(engine);
}

static bool is_readable(int fd, int milliseconds) {
  return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, milliseconds) == 1;
}

SCENARIO(serves_an_event_loop) {
  kiln_engine *engine = open_engine();
  int fd = kiln_fd(engine), numbers[] = {0, 1, 2, 3, 4}, left = 5;
  CHECK(!is_readable(fd, 0));
  for (int i = 0; i < left; i++) {
    kiln_request *request = constant(i);
    kiln_request_tag(request, &numbers[i]);
    kiln_load(engine, request);
  }
  while (left && is_readable(fd, 60000))
    for (kiln_job *job; (job = kiln_next(engine)); left--) {
      int *tag = kiln_tag(job);
      CHECK(value_of(job) == *tag);
    }
  CHECK(!left && !is_readable(fd, 0));
  CHECK(value_of(kiln_submit(engine, constant(0))) == 0 && !is_readable(fd, 0));
  kiln_close(engine);
}

static void hold_lock(void *context, const kiln_value *arguments, size_t count, kiln_reply *reply) {
  (void)context, (void)arguments, (void)count, (void)reply;
  touch("held");
  await_file("go");
}

SCENARIO(only_enqueues_and_keeps_the_folder_and_environment_of_that_moment) {
  kiln_engine *engine = open_engine();
  CHECK(kiln_define(engine, "hold", hold_lock, NULL, &error));
  kiln_release(kiln_run(engine, "require('kiln').host.hold()", NULL, 0));
  await_file("held");
  CHECK(mkdir("inner", 0700) == 0 && chdir("inner") == 0);
  touch("a.h");
  touch("b.h");
  setenv("CPATH", ".", 1);
  kiln_request *request = constant(5);
  kiln_request_add(request, "flags", "-includea.h");
  kiln_job *job = kiln_submit(engine, request);
  kiln_job *variable = kiln_run(engine, "return os.getenv 'CPATH'", NULL, 0);
  CHECK(chdir("..") == 0 && unsetenv("CPATH") == 0);
  kiln_job *later = kiln_run(engine, "return os.getenv 'CPATH'", NULL, 0);
  CHECK(kiln_wait(job, 0.05, &error) == KILN_PENDING && !error);
  touch("go");
  CHECK(value_of(job) == 5 && is_text(kiln_result(variable, NULL), "."));
  CHECK(kiln_result(later, NULL)->type == KILN_NIL);
  kiln_close(engine);
}

SCENARIO(ends_a_job_that_is_released_or_left_open) {
  kiln_engine *engine = kiln_open((const char *[]){"jobs=1", NULL}, &error);
  kiln_job *endless = submit_shell(engine, "touch \"$0/started\"; sleep 1000");
  await_file("started");
  kiln_release(endless);
  CHECK(value_of(kiln_submit(engine, constant(1))) == 1);
  submit_shell(engine, "touch \"$0/again\"; sleep 1000");
  await_file("again");
  kiln_close(engine);
}

enum { THREADS = 6, ROUNDS = 40 };

static void *use_engine(void *engine) {
  for (int i = 0; i < ROUNDS; i++) {
    kiln_job *job = (i % 2 ? kiln_load : kiln_submit)(engine, constant(i % 8));
    kiln_release(kiln_submit(engine, constant(i % 8)));
    if (i % 3 == 0) CHECK(kiln_wait(job, 60, &error) == KILN_OK && kiln_path(job, NULL, &error));
    CHECK(value_of(job) == i % 8);
  }
  return NULL;
}

SCENARIO(serves_many_threads_and_two_engines_at_once) {
  kiln_engine *engines[] = {open_engine(), open_engine()};
  pthread_t threads[THREADS];
  for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, use_engine, engines[i % 2]);
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
  CHECK(kiln_result(kiln_run(engines[0], "shared = 1", NULL, 0), &error));
  CHECK(kiln_result(kiln_run(engines[1], "return shared", NULL, 0), &error)->type == KILN_NIL);
  kiln_close(engines[0]);
  CHECK(value_of(kiln_submit(engines[1], constant(1))) == 1);
  kiln_close(engines[1]);
}

SCENARIO(unloads_what_is_released) {
  kiln_engine *engine = open_engine();
  kiln_job *job = kiln_load(engine, constant(1));
  CHECK(kiln_wait(job, KILN_FOREVER, &error) == KILN_OK);
  CHECK(count_lines("/proc/self/maps", "kernel.so") > 0);
  kiln_release(job);
  const char *script = "return require('kiln').load('c', { source = 'int n;' })";
  job = kiln_run(engine, "", NULL, 0);
  CHECK(kiln_result(job, &error) && count_lines("/proc/self/maps", "kernel.so") == 0);
  job = kiln_run(engine, script, NULL, 0);
  CHECK(kiln_result(job, &error) && count_lines("/proc/self/maps", "kernel.so") > 0);
  kiln_release(job);
  for (int tries = 0; count_lines("/proc/self/maps", "kernel.so"); tries++) {
    CHECK(tries < 3000);
    usleep(10000);
  }
  kiln_close(engine);
}
