/* A stand-in for a GPU's driver, which records its calls and runs nothing. gpu_driver.c is linked
 * with gpu_cuda.c or gpu_hip.c, which the vendors' own headers hold to their prototypes.
 *
 * It also models the rules whose breach a real driver may not report. Each names its source in
 * cuda.h, and hip_runtime_api.h has the same under HIP's names. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Both vendors number these alike. */
enum { GPU_INVALID_VALUE = 1, GPU_NO_DEVICE = 100, GPU_BAD_IMAGE = 200, GPU_WRONG_ARCH = 209 };
enum { GPU_WRONG_CONTEXT = 400, GPU_CAPTURING = 900, GPU_ARGUMENTS_MAX = 32 };

/* What a test may change. With `capturing`, every stream but the legacy one is being captured, in
 * the global mode. `sizes` are those of the arguments that a launch records. */
extern struct gpu_settings {
  int devices, version, capturing, sizes[GPU_ARGUMENTS_MAX];
} gpu_settings;

/* A module, a function, a stream or an event. */
typedef struct gpu_object {
  _Alignas(16) unsigned long long context;
  unsigned shared_max;
  struct gpu_object *module; /* A function's. */
  bool is_blocking;          /* Whether a stream was made without the non-blocking flag. */
  bool is_in_graph;          /* Whether one of a module's launches has been captured. */
} gpu_object;

/* Each records a call, and gives success. Benchmarks build with GPU_QUIET. */
int gpu_note(const char *name, const char *format, ...) __attribute__((format(printf, 2, 3)));
void gpu_note_arguments(void **arguments);
#ifdef GPU_QUIET
#define NOTE(...) 0
#define gpu_note_arguments(arguments) (void)0
#define MODEL(call) 0
#else
#define NOTE(...) gpu_note(__func__, __VA_ARGS__)
#define MODEL(call) (call)
#endif
/* Gives the status of a call to the model below, unless there is a failure already. */
#define THEN(status, call) ((status) ?: MODEL(call))

/* The order of work. Each of these returns a status.
 *
 * A stream runs its work in order. The legacy stream, 0 or 1, also waits for a context's blocking
 * streams, and they for it (cuStreamCreate). The handle 2 is another blocking stream in each thread
 * (CU_STREAM_PER_THREAD). A handle that a test has made up is non-blocking, as PyTorch's are. Work
 * is over only once the host has waited for it. Two uses of one address with no order between them
 * are the breach "race". A launch uses each of its recorded arguments that has a pointer's size. */
int gpu_copy(unsigned long long context, const void *stream, const void *to, const void *from);
int gpu_launch(const gpu_object *function, const void *stream, void **arguments);
int gpu_record(unsigned long long context, const void *stream, const void *event);
int gpu_await(unsigned long long context, const void *stream, const void *event);
int gpu_sync_event(const void *event);
int gpu_sync_stream(unsigned long long context, const void *stream);
/* This conflicts with any capture in the context, whatever its mode, as it would wait for work that
 * is never run (CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED). */
int gpu_sync(unsigned long long context);
/* Using a module after this is undefined (cuModuleUnload). So it is the breach "unloaded" if one of
 * its launches is queued or in a graph. */
int gpu_unload(const gpu_object *module);

/* Captures, of which there is one at a time. A call that spoils it is recorded as "spoilt".
 *
 * While a blocking stream is captured, the legacy stream cannot be used (cuStreamIsCapturing). An
 * unsafe call, such as one that allocates, frees or waits, spoils a capture in the global mode from
 * any thread, in the thread-local mode from the capturing thread, and in the relaxed mode never
 * (cuThreadExchangeStreamCaptureMode). */
enum { GPU_GLOBAL, GPU_THREAD_LOCAL, GPU_RELAXED };
int gpu_begin_capture(unsigned long long context, const void *stream, int mode);
int gpu_end_capture(void);
int gpu_is_capturing(unsigned long long context, const void *stream, int *is_capturing);
int gpu_unsafe(const char *name);
#define UNLESS_CAPTURING(status) (gpu_unsafe(__func__) ? GPU_CAPTURING : (status))

/* Whether this process may have a context on a device. If GPU_EXCLUSIVE names a folder, only one
 * process at a time may, among those that name it (CU_COMPUTEMODE_EXCLUSIVE_PROCESS). */
bool gpu_claim(int device);

void *gpu_new(unsigned long long context, unsigned shared_max);
/* Whether gpu_new made it for another context. Tests make up handles, which pass for any. */
int gpu_is_foreign(const void *handle, unsigned long long context);
unsigned gpu_elf_flags(const void *image);

/* For tests: the calls since it was last asked, one a line. */
const char *gpu_calls(void);
/* For tests: the breaches since it was last asked, one a line. */
const char *gpu_breaches(void);
/* For tests: runs `action` on a new thread, and waits for it. */
void gpu_on_thread(void *(*action)(void *));
