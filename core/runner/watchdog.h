/* The watchdog is the job process's second thread. The main thread blocks while it traces a step,
 * so the watchdog does what cannot wait. It collects the steps' output, keeps the slot's heartbeat
 * going, and kills the steps on a timeout or on SIGTERM. For a verbose job it also sends notes
 * (messages.h), so that the host can show each command and its output at once. */
#pragma once

#include "runner/slots.h"
#include "tracer/tracer.h"

#include <pthread.h>

enum { KILN__LOG_MAX = 1 << 20 };

typedef void kiln__note_sender(kiln__bytes note);

typedef struct {
  kiln__progress progress;
  atomic_bool cancelled;      /* SIGTERM has arrived. */
  int log_reader, log_writer; /* the pipe that the steps write their output to */
  int signals;                /* a signalfd for SIGTERM */
  int timer;                  /* a timerfd, which wakes the thread at the deadline */
  pthread_mutex_t lock;       /* It protects the fields below. */
  kiln__slot_lease lease;
  double deadline;
  kiln__note_sender *send_note; /* It is NULL unless the job is verbose. */
  kiln__buffer head, tail;      /* the start and the end of the output */
  uint64_t dropped;             /* how many bytes between those two were dropped */
} kiln__watchdog;

/* Starts the thread, which runs until the process exits. */
bool kiln__watchdog_start(kiln__watchdog *watchdog);
/* Takes over a job's lease, and starts its timeout, which is in seconds. `send_note` may be NULL.
 */
void kiln__watchdog_begin_job(kiln__watchdog *watchdog, kiln__slot_lease lease, double timeout,
                              kiln__note_sender *send_note);
/* Sends the note that a step is starting, if the job is verbose. */
void kiln__watchdog_note_step(kiln__watchdog *watchdog, kiln__reader step, kiln__reader argv,
                              kiln__reader worker);
/* Releases the lease, and stops the timeout. */
void kiln__watchdog_end_job(kiln__watchdog *watchdog);
/* Moves the output so far to the end of `log`. Output beyond KILN__LOG_MAX loses its middle. If
 * the deadline has passed, the job counts as interrupted, even if the thread has not yet run. */
void kiln__watchdog_take_log(kiln__watchdog *watchdog, kiln__buffer *log);
