/* Takes the place of some weak functions in Halide's runtime. Each is handed the call that it
 * serves as its user context, perhaps on a worker thread; or null, as the process ends. */
#include <dlfcn.h>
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
