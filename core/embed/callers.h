/* Notes which GPU a host's thread is using. A driver keeps that for each thread, and the work that
 * a thread asks for may run on another, so the note travels with the request.
 *
 * Only a driver that the process has loaded already is asked, and asking neither starts it nor
 * makes a context. lua/kiln/kernel/device/callers.lua uses the notes. */
#pragma once

#include "base/buffer.h"

#include <pthread.h>
#include <stdint.h>

enum { KILN__CUDA, KILN__HIP, KILN__DRIVER_COUNT };
enum { KILN__DRIVER_FUNCTIONS = 3, KILN__NO_DEVICE = -1 };

/* The drivers that have been found in the process. It starts zeroed. */
typedef struct {
  unsigned long long loads; /* How many libraries the process had loaded at the last search. */
  void *functions[KILN__DRIVER_COUNT][KILN__DRIVER_FUNCTIONS];
} kiln__drivers;

/* What one driver says about a thread. */
typedef struct {
  uint64_t driver; /* The address of the driver's first function, or 0 if it is not loaded. */
  uint64_t context, context_id; /* The id tells apart two contexts that have had one address. */
  int64_t device; /* An index, or KILN__NO_DEVICE if the thread has yet to choose one. */
} kiln__gpu_note;

/* It has no padding, so two can be compared by their bytes. */
typedef struct {
  kiln__gpu_note gpus[KILN__DRIVER_COUNT];
} kiln__caller;

/* Returns the note for this thread. `lock` protects `drivers`, and a fork must take it, because
 * glibc leaves its list of libraries locked in a child that is forked during a search. */
kiln__caller kiln__note_caller(kiln__drivers *drivers, pthread_mutex_t *lock);

/* Writes the driver, the context and the device of each note, as a list of lists. */
void kiln__put_caller(kiln__buffer *out, const kiln__caller *caller);
