/* The job process's second thread. While the first traces steps, it collects their output, keeps
 * the slot's pulse, and ends them when time is up or SIGTERM comes. */
#pragma once

#include "runner/slots.h"
#include "tracer/tracer.h"

#include <pthread.h>

enum { KILN__LOG_MAX = 1 << 20 };

typedef struct {
  kiln__ticket ticket;
  kiln__progress progress;
  atomic_bool cancelled;
  int log_pipe[2], signals;
  double deadline;
  pthread_mutex_t lock;    /* guards what follows */
  kiln__buffer head, tail; /* of the output */
  uint64_t dropped;
} kiln__minder;

/* The thread runs until the process exits. */
bool kiln__minder_start(kiln__minder *minder, kiln__ticket ticket, double timeout);
/* Moves the output so far to the end of `log`. Beyond KILN__LOG_MAX, its middle is dropped. */
void kiln__minder_take_log(kiln__minder *minder, kiln__buffer *log);
