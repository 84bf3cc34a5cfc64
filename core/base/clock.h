/* Clocks, in seconds and nanoseconds. */
#pragma once

#include <stdint.h>
#include <time.h>

static inline int64_t kiln__nanoseconds(struct timespec time) {
  return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static inline int64_t kiln__clock(clockid_t clock) {
  struct timespec time;
  clock_gettime(clock, &time);
  return kiln__nanoseconds(time);
}

/* Seconds on a clock that never steps. */
static inline double kiln__now(void) {
  return (double)kiln__clock(CLOCK_MONOTONIC) / 1e9;
}

static inline void kiln__sleep(double seconds) {
  int64_t total = (int64_t)(seconds * 1e9);
  nanosleep(&(struct timespec){total / 1000000000, total % 1000000000}, NULL);
}
