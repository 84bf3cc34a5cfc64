/* Reads the system's clocks as plain numbers, which are easier to compare than a struct
 * timespec. */
#pragma once

#include <stdint.h>
#include <time.h>

static inline int64_t kiln__nanoseconds(struct timespec time) {
  return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

/* Returns a clock's reading in nanoseconds. */
static inline int64_t kiln__clock(clockid_t clock) {
  struct timespec time;
  clock_gettime(clock, &time);
  return kiln__nanoseconds(time);
}

/* Returns the time in seconds on a clock that never steps, for measuring intervals. */
static inline double kiln__now(void) {
  return (double)kiln__clock(CLOCK_MONOTONIC) / 1e9;
}

/* Returns the time in seconds since 1970, as an entry records it. */
static inline double kiln__time_of_day(void) {
  return (double)kiln__clock(CLOCK_REALTIME) / 1e9;
}

/* A signal may end the sleep early. */
static inline void kiln__sleep(double seconds) {
  int64_t total = (int64_t)(seconds * 1e9);
  nanosleep(&(struct timespec){total / 1000000000, total % 1000000000}, NULL);
}
