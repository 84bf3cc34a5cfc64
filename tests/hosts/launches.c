/* Scenarios for kiln_bind and kiln_launch, with kernels that run on the host. */
#include "host.h"

#include <dlpack/dlpack.h>
#include <fenv.h>
#include <math.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#define POINTER(address) ((kiln_value){.type = KILN_POINTER, .pointer = (address)})
#define NUMBER(value) ((kiln_value){.type = KILN_NUMBER, .number = (value)})
#define COUNT(array) (sizeof(array) / sizeof *(array))

static const kiln_launch_options ONE = {.grid = {1, 1, 1}};

/* `copy` stores its second argument. `slow` is the same, but its hook keeps every launch in Lua. */
static const char COPY[] =
    "local kiln, fields = require 'kiln', ...\n"
    "local function define()\n"
    "  local a = load('return { \"a\", ' .. fields .. ' }')()\n"
    "  return kiln.jit { backend = 'c', name = 'copy', parameters = { { 'to', type = '*u8' }, a "
    "},\n"
    "    source = '__typeof__(a) v = a; __builtin_memcpy(to, &v, sizeof v); to[8] = sizeof v;' }\n"
    "end\n"
    "local copy, slow, calls = define(), define(), 0\n"
    "slow:on('before_run', function() end)\n"
    "return { copy = copy, slow = slow, calls = function() return calls end,\n"
    "  hook = function() copy:on('before_launch', function() calls = calls + 1 end) end }";

static kiln_job *define_copy(kiln_engine *engine, const char *fields) {
  return kiln_run(engine, COPY, &TEXT(fields), 1);
}

static kiln_launcher *bind_to(kiln_job *job, const char *member) {
  kiln_launcher *launcher = kiln_bind(job, member, &error);
  CHECK(launcher);
  return launcher;
}

/* Returns what `copy` has stored, or -1 after an error. */
static int64_t copy(kiln_launcher *launcher, kiln_value value) {
  _Alignas(16) int64_t to[2] = {0};
  return kiln_launch(launcher, &ONE, (kiln_value[]){POINTER(to), value}, 2, &error) ? to[0] : -1;
}

static void compare(kiln_launcher *quick, kiln_launcher *slow, kiln_value value) {
  _Alignas(16) char to[2][16] = {{0}};
  kiln_error *errors[2] = {NULL, NULL};
  for (int i = 0; i < 2; i++) {
    kiln_value arguments[] = {POINTER(to[i]), value};
    CHECK(kiln_launch(i ? slow : quick, &ONE, arguments, 2, &errors[i]) == !errors[i]);
  }
  CHECK(memcmp(to[0], to[1], sizeof *to) == 0 && !errors[0] == !errors[1]);
  CHECK(!errors[0] || strcmp(errors[0]->message, errors[1]->message) == 0);
  for (int i = 0; i < 2; i++) kiln_error_free(errors[i]);
}

static kiln_value random_value(unsigned *seed) {
  static const int64_t INTEGERS[] = {0,    1,        -1,        3,         127,       128,      255,
                                     -129, 16777217, INT32_MAX, 1LL << 31, 1LL << 53, INT64_MIN};
  static const double REALS[] = {0,    -0.0, 1,      2,      0.5,    0.1,      200,
                                 3e10, 1e39, 0x1p53, 0x1p63, 0x1p64, INFINITY, -0x1p64};
  static _Alignas(16) float memory[8];
  static int64_t shape = 4;
  static DLTensor tensor;
  int64_t integer = INTEGERS[rand_r(seed) % COUNT(INTEGERS)];
  double real = REALS[rand_r(seed) % COUNT(REALS)];
  int either = rand_r(seed) % 2;
  DLDevice device = {rand_r(seed) % 4 ? kDLCPU : kDLCUDA, 0};
  DLDataType type = {rand_r(seed) % 4 ? kDLFloat : kDLInt, 32, 1};
  tensor = (DLTensor){memory, device, 1, type, &shape, NULL, rand_r(seed) % 2 * sizeof(float)};
  kiln_value values[] = {
      {.type = KILN_NIL},
      {.type = KILN_BOOLEAN, .integer = either},
      INTEGER(integer),
      {.type = KILN_UNSIGNED, .integer = integer},
      NUMBER(real),
      {.type = KILN_FLOAT, .number = real, .size = either ? 4 : 8},
      POINTER(either ? memory + rand_r(seed) % 2 : NULL),
      {.type = KILN_TENSOR, .pointer = &tensor, .integer = either},
      TEXT("text"),
  };
  return values[rand_r(seed) % COUNT(values)];
}

SCENARIO(launches_as_lua_would_on_random_arguments) {
  static const char *const PARAMETERS[] = {"", "type = 'i8', default = 5", "type = 'u64'",
                                           "type = 'fp32'", "type = '*fp32'"};
  kiln_engine *engine = open_engine();
  unsigned seed = 26;
  for (size_t i = 0; i < COUNT(PARAMETERS); i++) {
    kiln_job *job = define_copy(engine, PARAMETERS[i]);
    kiln_launcher *quick = bind_to(job, "copy"), *slow = bind_to(job, "slow");
    for (int j = 0; j < 1000; j++) compare(quick, slow, random_value(&seed));
    kiln_release(job);
  }
  kiln_close(engine);
}

SCENARIO(launches_the_variant_for_each_constant) {
  kiln_engine *engine = open_engine();
  kiln_launcher *launcher = bind_to(define_copy(engine, "constant = true"), "copy");
  for (int i = 0; i < 6; i++) CHECK(copy(launcher, INTEGER(5 + i % 2)) == 5 + i % 2);
  kiln_close(engine);
}

static void *launch_many(void *launcher) {
  for (int i = 0; i < 2000; i++) CHECK(copy(launcher, INTEGER(i)) == i);
  return NULL;
}

static void launch_on_threads(kiln_launcher *launcher) {
  pthread_t threads[4];
  for (size_t i = 0; i < COUNT(threads); i++)
    CHECK(pthread_create(&threads[i], NULL, launch_many, launcher) == 0);
  for (size_t i = 0; i < COUNT(threads); i++) pthread_join(threads[i], NULL);
}

/* The threads would wait for ever if they needed the lock, which this holds. */
static void hold_lock(void *launcher, const kiln_value *given, size_t count, kiln_reply *reply) {
  (void)given, (void)count, (void)reply;
  launch_on_threads(launcher);
  CHECK(copy(launcher, INTEGER(3)) == -1 && failed_with("usage", "a callback cannot wait"));
}

SCENARIO(launches_from_threads_and_then_takes_no_lock) {
  kiln_engine *engine = open_engine();
  kiln_job *job = define_copy(engine, "");
  kiln_launcher *launcher = bind_to(job, "copy");
  CHECK(bind_to(job, "copy") == launcher && kiln_next(engine) == job);
  launch_on_threads(launcher);
  CHECK(kiln_define(engine, "hold", hold_lock, launcher, &error));
  alarm(120);
  CHECK(kiln_result(kiln_run(engine, "require('kiln').host.hold()", NULL, 0), &error));
  kiln_close(engine);
}

SCENARIO(launches_through_a_hook_that_is_added_later) {
  kiln_engine *engine = open_engine();
  kiln_job *job = define_copy(engine, "");
  kiln_launcher *launcher = bind_to(job, "copy");
  CHECK(copy(launcher, INTEGER(3)) == 3 && kiln_result(kiln_call(job, "hook", NULL, 0), &error));
  CHECK(copy(launcher, INTEGER(3)) == 3 && copy(launcher, INTEGER(3)) == 3);
  CHECK(kiln_result(kiln_call(job, "calls", NULL, 0), &error)->integer == 2);
  kiln_close(engine);
}

SCENARIO(launches_in_the_default_floating_point_mode) {
  kiln_engine *engine = open_engine();
  kiln_launcher *launcher = bind_to(define_copy(engine, "type = 'fp32'"), "copy");
  fesetround(FE_DOWNWARD);
  for (int i = 0; i < 2; i++) CHECK(copy(launcher, NUMBER(0.1)) == 0x3dcccccd);
  CHECK(fegetround() == FE_DOWNWARD);
  kiln_close(engine);
}

SCENARIO(meets_no_trap_for_what_a_launch_has_computed) {
  const char *script =
      "return require('kiln').jit { backend = 'c', name = 'divide',\n"
      "  parameters = { 'n' }, source = 'volatile long double z = 0; z = n / z;' }";
  volatile long double own = 2;
  kiln_engine *engine = open_engine();
  kiln_launcher *launcher = bind_to(kiln_run(engine, script, NULL, 0), NULL);
  feenableexcept(FE_DIVBYZERO);
  for (int i = 0; i < 2; i++) {
    CHECK(kiln_launch(launcher, &ONE, &INTEGER(3), 1, &error));
    own = own * own;
  }
  kiln_close(engine);
}

SCENARIO(forks_and_goes_on_launching) {
  kiln_engine *engine = open_engine();
  kiln_launcher *launcher = bind_to(define_copy(engine, ""), "copy");
  int status;
  CHECK(copy(launcher, INTEGER(3)) == 3);
  pid_t child = fork();
  CHECK(copy(launcher, INTEGER(5)) == 5 && copy(launcher, INTEGER(16)) == 16);
  if (child == 0) _exit(EXIT_SUCCESS);
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  kiln_close(engine);
}

SCENARIO(is_told_of_mistakes_in_launches) {
  kiln_engine *engine = open_engine();
  kiln_job *job = define_copy(engine, "type = 'i8'");
  CHECK(!kiln_bind(job, "absent", &error) && failed_with("usage", "no member 'absent'"));
  CHECK(!kiln_bind(job, "hook", &error) && failed_with("usage", "needs a kernel, not a function"));
  CHECK(!kiln_bind(NULL, NULL, &error) && failed_with("system", "no memory"));
  CHECK(!kiln_launch(NULL, &ONE, NULL, 0, &error) && failed_with("usage", "needs a launcher"));
  kiln_launcher *launcher = bind_to(job, "copy");
  CHECK(copy(launcher, INTEGER(3)) == 3);
  CHECK(copy(launcher, INTEGER(131)) == -1 && failed_with("usage", "'a' (i8) cannot be 131"));
  CHECK(!kiln_launch(launcher, &ONE, NULL, 2, &error) && failed_with("usage", "is NULL"));
  _Alignas(16) char to[16];
  kiln_launch_options blocked = {.grid = {1, 1, 1}, .block = {32, 1, 1}};
  CHECK(!kiln_launch(launcher, &blocked, (kiln_value[]){POINTER(to), INTEGER(3)}, 2, &error));
  CHECK(failed_with("usage", "a grid has no field 'block'"));
  kiln_launch_options streamed = {{1, 1, 1}, .stream = to};
  CHECK(!kiln_launch(launcher, &streamed, (kiln_value[]){POINTER(to), INTEGER(3)}, 2, &error));
  CHECK(failed_with("usage", "stream"));
  CHECK(kiln_next(engine) == job && !kiln_next(engine));
  kiln_close(engine);
}

SCENARIO(is_told_of_an_exception_in_a_launch) {
  const char *script = "return require('kiln').jit { backend = 'cpp', name = 'picky',\n"
                       "  parameters = { 'n' }, source = 'if (n == 5) throw \"five\";' }";
  kiln_engine *engine = open_engine();
  kiln_launcher *launcher = bind_to(kiln_run(engine, script, NULL, 0), NULL);
  for (int i = 0; i < 2; i++) {
    CHECK(!kiln_launch(launcher, &ONE, &INTEGER(5), 1, &error));
    CHECK(failed_with("exception", "picky threw a C++ exception: five"));
    CHECK(kiln_launch(launcher, &ONE, &INTEGER(3), 1, &error));
  }
  kiln_close(engine);
}

SCENARIO(keeps_a_bound_kernel_until_its_job_is_released) {
  const char *watch = "local kernels = (...):wait()\n"
                      "weak = setmetatable({ kernels.copy }, { __mode = 'v' })\n"
                      "kernels.copy, kernels.hook = nil, nil";
  const char *is_kept = "collectgarbage() collectgarbage() return weak[1] ~= nil";
  kiln_engine *engine = open_engine();
  kiln_job *job = define_copy(engine, "");
  kiln_launcher *launcher = bind_to(job, "copy");
  CHECK(copy(launcher, INTEGER(3)) == 3);
  CHECK(kiln_result(kiln_run(engine, watch, &(kiln_value){KILN_JOB, .job = job}, 1), &error));
  CHECK(kiln_result(kiln_run(engine, is_kept, NULL, 0), &error)->integer);
  CHECK(copy(launcher, INTEGER(5)) == 5);
  kiln_release(job);
  CHECK(!kiln_result(kiln_run(engine, is_kept, NULL, 0), &error)->integer);
  kiln_close(engine);
}
