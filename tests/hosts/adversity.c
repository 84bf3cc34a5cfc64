/* These hosts meet bad timing, lost runners, and scripts and callbacks that misbehave. */
#include "host.h"

#include <dirent.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

static void write_file(const char *path, const char *text) {
  FILE *file = fopen(path, "we");
  CHECK(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

/* Reads /proc/self/task/ID/NAME of the engine's thread. */
static void read_of_engine(const char *name, char *text, size_t size) {
  char path[512];
  DIR *threads = opendir("/proc/self/task");
  CHECK(threads);
  *text = '\0';
  for (const struct dirent *each; (each = readdir(threads));) {
    snprintf(path, sizeof path, "/proc/self/task/%s/comm", each->d_name);
    if (*each->d_name == '.' || !count_lines(path, "kiln\n")) continue;
    snprintf(path, sizeof path, "/proc/self/task/%s/%s", each->d_name, name);
    FILE *file = fopen(path, "re");
    CHECK(file);
    text[fread(text, 1, size - 1, file)] = '\0';
    fclose(file);
  }
  closedir(threads);
}

/* Finds the runner among the children of the engine's thread. So the job that started the runner
 * must not have been waited for with KILN_FOREVER, which may do the work on the waiting thread. */
static pid_t find_runner(void) {
  char children[64];
  read_of_engine("children", children, sizeof children);
  pid_t runner = (pid_t)strtol(children, NULL, 10);
  CHECK(runner > 0);
  return runner;
}

static const char HELD_UP[] =
    "touch \"$0/started\"; until [ -e \"$0/go\" ]; do sleep 0.01; done; echo ok >out";

SCENARIO(goes_on_when_the_runner_is_killed_or_idles_out) {
  kiln_engine *engine = kiln_open((const char *[]){"idle=0.05", NULL}, &error);
  kiln_job *job = submit_shell(engine, HELD_UP);
  await_file("started");
  CHECK(unlink("started") == 0 && kill(find_runner(), SIGKILL) == 0);
  await_file("started");
  pid_t second = find_runner();
  touch("go");
  CHECK(kiln_wait(job, 60, &error) == KILN_OK && waitpid(second, NULL, 0) == second);
  CHECK(value_of(kiln_submit(engine, constant(1))) == 1);
  kiln_close(engine);
}

/* Whether the engine's thread soon stops running altogether for a while. */
static bool comes_to_rest(void) {
  char before[4096], after[4096];
  for (int tries = 0; tries < 100; tries++) {
    read_of_engine("status", before, sizeof before);
    usleep(150000);
    read_of_engine("status", after, sizeof after);
    const char *switches = strstr(before, "voluntary");
    if (strstr(before, "(sleeping)") && strstr(after, "(sleeping)") && strstr(after, switches))
      return true;
  }
  return false;
}

SCENARIO(sleeps_while_it_waits_and_when_it_is_idle) {
  kiln_engine *engine = open_engine();
  kiln_job *job = submit_shell(engine, HELD_UP);
  await_file("started");
  CHECK(comes_to_rest());
  touch("go");
  CHECK(kiln_wait(job, 60, &error) == KILN_OK && kill(find_runner(), SIGKILL) == 0);
  CHECK(comes_to_rest());
  kiln_close(engine);
}

SCENARIO(keeps_the_environment_of_a_job_that_has_to_wait) {
  kiln_engine *engine = open_engine();
  kiln_value held = {.type = KILN_JOB, .job = submit_shell(engine, HELD_UP)};
  setenv("WORD", "first", 1);
  const char *script = "(...):wait()\n"
                       "local ran = require('kiln').run { 'printenv', 'WORD' }\n"
                       "return os.getenv 'WORD' .. ran.stdout";
  kiln_job *job = kiln_run(engine, script, &held, 1);
  setenv("WORD", "second", 1);
  CHECK(is_text(kiln_result(kiln_run(engine, "return os.getenv 'WORD'", NULL, 0), NULL), "second"));
  touch("go");
  CHECK(is_text(kiln_result(job, &error), "firstfirst\n"));
  kiln_close(engine);
}

static void *submit_when_cancelled(void *engine) {
  pthread_cancel(pthread_self());
  kiln_close(open_engine());
  kiln_submit(engine, constant(1));
  pthread_testcancel();
  return NULL;
}

SCENARIO(cancels_a_thread_as_it_opens_closes_and_submits) {
  kiln_engine *engine = open_engine();
  pthread_t thread;
  void *result;
  alarm(60);
  pthread_create(&thread, NULL, submit_when_cancelled, engine);
  CHECK(pthread_join(thread, &result) == 0 && result == PTHREAD_CANCELED);
  CHECK(poll(&(struct pollfd){.fd = kiln_fd(engine), .events = POLLIN}, 1, -1) == 1);
  CHECK(value_of(kiln_next(engine)) == 1);
  kiln_close(engine);
}

static void do_nothing(int signal_number) {
  (void)signal_number;
}

SCENARIO(is_interrupted_all_the_time) {
  sigaction(SIGALRM, &(struct sigaction){.sa_handler = do_nothing}, NULL);
  setitimer(ITIMER_REAL, &(struct itimerval){{0, 300}, {0, 300}}, NULL);
  for (int round = 0; round < 2; round++) {
    kiln_engine *engine = open_engine();
    CHECK(value_of(kiln_submit(engine, constant(1))) == 1);
    kiln_close(engine);
  }
}

static atomic_int rounds;

static void linger(void *context, const kiln_value *arguments, size_t count, kiln_reply *reply) {
  (void)context, (void)arguments, (void)count, (void)reply;
  rounds++;
  for (volatile int i = 0; i < 500000; i++) continue;
}

SCENARIO(gets_the_lock_of_an_engine_that_is_never_idle) {
  enum { TURNS = 20, ROUNDS_MAX = 5000 };
  kiln_engine *engine = open_engine();
  CHECK(kiln_define(engine, "linger", linger, NULL, &error));
  const char *script = "for _ = 1, ... do require('kiln').host.linger() coroutine.yield() end";
  kiln_job *busy = kiln_run(engine, script, &INTEGER(ROUNDS_MAX), 1);
  for (int i = 0; i < TURNS; i++) {
    for (int seen = rounds; rounds < seen + 2 && rounds < ROUNDS_MAX;) usleep(100);
    CHECK(kiln_define(engine, "again", linger, NULL, &error));
  }
  CHECK(kiln_wait(busy, 0, NULL) == KILN_PENDING);
  kiln_close(engine);
}

/* Two engines whose callbacks waited for each other would wait for ever, and so would a fork. */
static void use_other(void *other, const kiln_value *arguments, size_t count, kiln_reply *reply) {
  (void)arguments, (void)count, (void)reply;
  CHECK(!kiln_open(NULL, &error) && failed_with("usage", "callback cannot wait"));
  CHECK(!kiln_define(other, "f", use_other, NULL, &error) && failed_with("usage", "callback"));
  kiln_job *endless = submit_shell(other, "sleep 1000");
  CHECK(fails_with(kiln_call(endless, NULL, NULL, 0), "usage", "callback cannot wait"));
  CHECK(fails_with(endless, "usage", "callback cannot wait"));
  kiln_close(other);
}

SCENARIO(has_a_callback_that_would_wait_for_another_engine) {
  kiln_engine *engine = open_engine(), *other = open_engine();
  CHECK(kiln_define(engine, "use", use_other, other, &error));
  CHECK(kiln_result(kiln_run(engine, "require('kiln').host.use()", NULL, 0), &error));
  CHECK(kiln_result(kiln_run(other, "", NULL, 0), &error));
  kiln_close(other);
  kiln_close(engine);
}

SCENARIO(hears_of_errors_that_cannot_describe_themselves) {
  static const char *const SCRIPTS[] = {
      "coroutine.yield() error(setmetatable({}, { __tostring = function() return print end }))",
      "coroutine.yield() error(setmetatable({}, { __tostring = function() error() end }))",
      "coroutine.yield() _, e = pcall(require('kiln').fail, 'script', 'x') e.log = true error(e)",
  };
  kiln_engine *engine = open_engine();
  for (size_t i = 0; i < sizeof SCRIPTS / sizeof *SCRIPTS; i++) {
    kiln_job *job = kiln_run(engine, SCRIPTS[i], NULL, 0);
    CHECK(kiln_wait(job, 20, &error) == KILN_FAILED && *error->message);
    CHECK(failed_with("script", ""));
  }
  kiln_close(engine);
}

SCENARIO(gets_bytes_that_are_aligned_for_any_type) {
  kiln_engine *engine = open_engine();
  const void *bytes = kiln_bytes(submit_shell(engine, "printf abc >out"), NULL, NULL, &error);
  CHECK(bytes && (uintptr_t)bytes % alignof(max_align_t) == 0 && strcmp(bytes, "abc") == 0);
  kiln_close(engine);
}

SCENARIO(unloads_what_loads_as_one_function) {
  write_file("one.lua",
             "local kiln = require 'kiln'\n"
             "return { name = 'one', options = {}, plan = function()\n"
             "  return kiln.submit('c', { source = 'int f(void) { return 1; }' }) end,\n"
             "  load = function(it) return kiln.library(it:path(), { f = 'int (void)' }).f end }");
  kiln_engine *engine = kiln_open((const char *[]){"plugin_path=.", NULL}, &error);
  kiln_job *job = kiln_load(engine, kiln_request_new("one"));
  CHECK(kiln_wait(job, 60, &error) == KILN_OK && count_lines("/proc/self/maps", "kernel.so"));
  kiln_release(job);
  for (int tries = 0; count_lines("/proc/self/maps", "kernel.so"); tries++) {
    CHECK(tries < 2000);
    usleep(10000);
  }
  kiln_close(engine);
}

SCENARIO(closes_with_messages_still_queued) {
  for (int round = 0; round < 4; round++) {
    kiln_engine *engine = open_engine();
    for (int i = 0; i < 50; i++) {
      setenv("ROUND", i % 2 ? "odd" : "even", 1);
      kiln_job *job = kiln_load(engine, constant(i));
      if (i % 3 == 0) kiln_release(job);
    }
    kiln_close(engine);
    CHECK(waitpid(-1, NULL, WNOHANG) < 0);
  }
}
