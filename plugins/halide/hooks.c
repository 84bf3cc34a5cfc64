/* Linked into Halide's runtime. The halide_ functions take the place of weak ones there. Each gets
 * the call that it serves as its user context, perhaps on a worker thread; or null, at exit. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>

/* Declared again in abi.lua. */
typedef struct {
  void *context, *stream;
  atomic_int has_failed;
  char message[1024];
} kiln_halide_call;

/* Halide's own aborts. Of several threads that fail, the first is heard. */
void halide_error(void *user_context, const char *message) {
  kiln_halide_call *call = user_context;
  if (!call)
    fprintf(stderr, "Halide: %s\n", message);
  else if (!atomic_exchange(&call->has_failed, 1))
    snprintf(call->message, sizeof call->message, "%s", message);
}

/* Keeps a pipeline's library loaded for good. */
bool kiln_halide_keep(const char *path) {
  return dlopen(path, RTLD_NOW | RTLD_NOLOAD | RTLD_NODELETE);
}

void halide_shutdown_thread_pool(void);

static pthread_rwlock_t running = PTHREAD_RWLOCK_INITIALIZER;
static _Thread_local bool has_paused;

int kiln_halide_run(int (*pipeline)(void **), void **arguments) {
  pthread_rwlock_rdlock(&running);
  int status = pipeline(arguments);
  pthread_rwlock_unlock(&running);
  return status;
}

/* A child would inherit a pool without its threads. Both sides start a new one when they need it.
 */
static void before_fork(void) {
  has_paused = pthread_rwlock_trywrlock(&running) == 0;
  if (has_paused) halide_shutdown_thread_pool();
}

static void after_fork_in_parent(void) {
  if (has_paused) pthread_rwlock_unlock(&running);
}

static void after_fork_in_child(void) {
  pthread_rwlock_init(&running, NULL);
}

__attribute__((constructor)) static void watch_forks(void) {
  pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

static void *_Atomic cuda;

/* Halide keeps the functions that it finds, so only the first driver can be used. */
bool kiln_halide_use_cuda(const char *path) {
  void *driver = dlopen(path, RTLD_NOW), *earlier = NULL;
  return driver && (atomic_compare_exchange_strong(&cuda, &earlier, driver) || earlier == driver);
}

void *halide_cuda_get_symbol(void *user_context, const char *name) {
  (void)user_context;
  return cuda ? dlsym(cuda, name) : NULL;
}

int halide_cuda_acquire_context(void *user_context, void **context, bool create) {
  const kiln_halide_call *call = user_context;
  *context = call ? call->context : NULL;
  return create && !*context ? -1 : 0;
}

int halide_cuda_release_context(void *user_context) {
  (void)user_context;
  return 0;
}

int halide_cuda_get_stream(void *user_context, void *context, void **stream) {
  const kiln_halide_call *call = user_context;
  (void)context;
  *stream = call ? call->stream : NULL;
  return 0;
}
