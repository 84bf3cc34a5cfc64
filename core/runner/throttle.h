/* The throttle decides how many jobs one runner may run at once. It starts from the `jobs` setting,
 * and allows fewer if the jobs would not fit in memory, or if a job was recently killed. */
#pragma once

#include <stdint.h>

/* Initialise it to zero, and set `jobs` and `memory` before use. */
typedef struct {
  uint64_t jobs, memory; /* the settings of the same names */
  uint64_t job_memory;   /* the bytes that a job is expected to need; 0 until one is measured */
  uint64_t backoff;      /* how many fewer jobs run, because one was killed */
} kiln__throttle;

/* Returns how many jobs may run at once, which is at least 1. */
uint64_t kiln__throttle_width(const kiln__throttle *throttle);
/* Notes that a job has finished, having had at most `memory_used` bytes resident. */
void kiln__throttle_finished(kiln__throttle *throttle, uint64_t memory_used);
/* Notes that a job was killed while `running` jobs ran, itself included. */
void kiln__throttle_killed(kiln__throttle *throttle, uint64_t running);
