/* Scenarios for kiln_launch on a GPU. They are linked with the mock of CUDA's driver. */
#include "../support/gpu_driver.h"
#include "host.h"

#include <pthread.h>
#include <unistd.h>

int cuCtxSetCurrent(void *context);
int cuCtxGetCurrent(void **context);
void *gpu_new_context(int device);

static kiln_launch_options options = {{2, 3, 4}, {32, 1, 1}, 64, (void *)0x50};

static bool launch(kiln_launcher *launcher, int64_t number) {
  kiln_value arguments[] = {{.type = KILN_POINTER, .pointer = (void *)0x100}, INTEGER(number)};
  gpu_calls();
  return kiln_launch(launcher, &options, arguments, 2, &error);
}

static void *launch_seven(void *launcher) {
  CHECK(launch(launcher, 7));
  const char *calls = gpu_calls();
  CHECK(strstr(calls, "argument 07000000") && strstr(calls, "2,3,4 32,1,1 64 0x50"));
  return NULL;
}

/* The thread would wait for ever if it needed the lock, which this holds. */
static void hold_lock(void *launcher, const kiln_value *given, size_t count, kiln_reply *reply) {
  (void)given, (void)count, (void)reply;
  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, launch_seven, launcher) == 0);
  pthread_join(thread, NULL);
}

SCENARIO(launches_in_the_context_of_its_thread) {
  kiln_engine *engine = open_engine();
  kiln_request *request = kiln_request_new("cuda");
  kiln_request_set(request, "source",
                   "extern \"C\" __global__ void set(int *x, int n) { *x = n; }");
  kiln_request_add(request, "functions", "set=void (int *, int)");
  kiln_launcher *launcher = kiln_bind(kiln_load(engine, request), "set", &error);
  CHECK(launcher && kiln_define(engine, "hold", hold_lock, launcher, &error));
  gpu_settings.sizes[0] = 8;
  gpu_settings.sizes[1] = 4;

  for (int i = 0; i < 3; i++) CHECK(cuCtxSetCurrent(NULL) == 0 && launch(launcher, 3));
  alarm(120);
  CHECK(kiln_result(kiln_run(engine, "require('kiln').host.hold()", NULL, 0), &error));
  CHECK(!launch(launcher, 1LL << 40) && failed_with("usage", "argument 2 of set"));

  void *own = gpu_new_context(0), *current;
  CHECK(cuCtxSetCurrent(own) == 0 && launch(launcher, 3) && strstr(gpu_calls(), "cuModuleLoad"));
  launch_seven(launcher);
  CHECK(cuCtxGetCurrent(&current) == 0 && current == own);

  options.grid[0] = UINT32_MAX;
  CHECK(!launch(launcher, 3) && failed_with("device", "cannot launch set"));
  options.grid[0] = 0;
  CHECK(launch(launcher, 3) && !strstr(gpu_calls(), "cuLaunchKernel"));
  kiln_close(engine);
}

static void note_thread(void *thread, const kiln_value *given, size_t count, kiln_reply *reply) {
  (void)given, (void)count, (void)reply;
  *(pthread_t *)thread = pthread_self();
}

/* A per-thread stream needs this, although the build ends on the engine's thread. */
SCENARIO(launches_on_its_thread_after_a_build) {
  const char *script = "local kernel = require('kiln').jit { backend = 'cuda', name = 'set',\n"
                       "  parameters = { { 'x', type = '*i32' }, 'n' }, source = '*x = n;' }\n"
                       "kernel:on('before_launch', require('kiln').host.note)\n"
                       "return kernel";
  kiln_engine *engine = open_engine();
  pthread_t thread = 0;
  CHECK(kiln_define(engine, "note", note_thread, &thread, &error));
  kiln_launcher *launcher = kiln_bind(kiln_run(engine, script, NULL, 0), NULL, &error);
  options = (kiln_launch_options){.grid = {1, 1, 1}};
  CHECK(launch(launcher, 3) && pthread_equal(thread, pthread_self()));
  kiln_close(engine);
}
