/* Keeps the tracer and a thread that stops often on one core, for as long as the burst lasts.
 *
 * Linux would run them on two cores, and the thread's core would fall idle at every stop. Waking it
 * is most of the cost of a stop in a virtual machine. Only one thread is bound at a time, so a
 * program's other threads still run in parallel. It gets its own affinity back before any call that
 * could read that, change it or pass it on, so a program never sees the difference. */
#pragma once

#include "tracer/tracee.h"

#include <sched.h>

/* It starts as zeros. */
typedef struct {
  pid_t latest;    /* the thread that stopped last */
  unsigned streak; /* how many times in a row it has stopped */
  pid_t bound;     /* the thread that shares the tracer's core, or 0 */
  bool is_off;     /* One thread has used another's affinity, which could happen at any moment. */
  bool is_shared;  /* The tracer serves several steps, which binding would draw to one core. */
  cpu_set_t tracer_cores, thread_cores; /* the affinities to give back */
} kiln__affinity;

/* Call this just before a stopped thread is resumed. */
void kiln__affinity_note_stop(kiln__affinity *affinity, const kiln__thread *thread);
/* Ends a burst, and gives both affinities back. */
void kiln__affinity_restore(kiln__affinity *affinity);
