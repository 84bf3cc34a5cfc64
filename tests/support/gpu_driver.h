/* A stand-in for a GPU's driver, which records its calls and runs nothing. gpu_driver.c is linked
 * with gpu_cuda.c or gpu_hip.c, which the vendors' own headers hold to their prototypes. */
#pragma once

#include <stddef.h>

/* Both vendors number these alike. */
enum { GPU_INVALID_VALUE = 1, GPU_NO_DEVICE = 100, GPU_BAD_IMAGE = 200, GPU_WRONG_ARCH = 209 };
enum { GPU_WRONG_CONTEXT = 400, GPU_CAPTURING = 900, GPU_ARGUMENTS_MAX = 32 };

/* What a test may change. `sizes` are those of the arguments that a launch records. */
extern struct gpu_settings {
  int devices, version, capturing, sizes[GPU_ARGUMENTS_MAX];
} gpu_settings;

/* A module, a function, a stream or an event. */
typedef struct {
  unsigned long long context;
  unsigned shared_max;
} gpu_object;

/* Each records a call, and gives success. Benchmarks build with GPU_QUIET. */
int gpu_note(const char *name, const char *format, ...) __attribute__((format(printf, 2, 3)));
void gpu_note_arguments(void **arguments);
#ifdef GPU_QUIET
#define NOTE(...) 0
#define gpu_note_arguments(arguments) (void)0
#else
#define NOTE(...) gpu_note(__func__, __VA_ARGS__)
#endif
/* The status of a call that spoils a capture, if there is one. */
#define UNLESS_CAPTURING(status)                                                                   \
  (gpu_settings.capturing ? gpu_note("spoilt", "%s", __func__), GPU_CAPTURING : (status))

void *gpu_new(unsigned long long context, unsigned shared_max);
/* Whether gpu_new made it for another context. Tests make up handles, which pass for any. */
int gpu_is_foreign(const void *handle, unsigned long long context);
unsigned gpu_elf_flags(const void *image);

/* For tests: the calls since it was last asked, one a line. */
const char *gpu_calls(void);
/* For tests: runs `action` on a new thread, and waits for it. */
void gpu_on_thread(void *(*action)(void *));
