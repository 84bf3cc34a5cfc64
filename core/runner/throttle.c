/* Like TCP's congestion window, the width halves after a kill and grows by one with each job. */
#include "runner/throttle.h"

enum {
  DEFAULT_JOB_MEMORY = 512 << 20,
  DECAY = 32, /* Each finished job lowers the memory estimate by one part in this many. */
};

uint64_t kiln__throttle_width(const kiln__throttle *throttle) {
  uint64_t width = throttle->jobs > throttle->backoff ? throttle->jobs - throttle->backoff : 1;
  uint64_t job_memory = throttle->job_memory ? throttle->job_memory : DEFAULT_JOB_MEMORY;
  uint64_t fitting = throttle->memory / job_memory;
  if (fitting < width) width = fitting;
  return width ? width : 1;
}

/* The estimate jumps to any new peak, and decays slowly. */
void kiln__throttle_finished(kiln__throttle *throttle, uint64_t memory_used) {
  throttle->job_memory -= throttle->job_memory / DECAY;
  if (memory_used > throttle->job_memory) throttle->job_memory = memory_used;
  if (throttle->backoff) throttle->backoff--;
}

void kiln__throttle_killed(kiln__throttle *throttle, uint64_t running) {
  uint64_t width = running > 1 ? running / 2 : 1;
  throttle->backoff = throttle->jobs > width ? throttle->jobs - width : 0;
}
