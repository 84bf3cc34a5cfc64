/* On a cache miss kiln-cc forks. The child traces the command and stores its result. The parent,
 * which is the process that the caller knows, becomes a proxy for the command: it passes signals on
 * to it, and ends as it did. There are two processes for two reasons:
 *
 * - A command may leave a daemon running, which cannot outlive its tracer.
 * - If the child dies for any reason before the command has ended, the parent can still run it. */
#pragma once

#include "tracer/tracer.h"

/* The two processes share this structure. */
typedef struct {
  kiln__progress progress;
  sigset_t signal_mask; /* the caller's */
  int release;          /* The parent waits until the child closes this pipe. */
  int status;           /* the command's wait status */
  atomic_bool has_status;
  atomic_bool is_signalled; /* The parent has received a signal. */
  atomic_bool lingers;      /* The child goes on after the parent has ended. */
} kiln__proxy;

/* Forks, and returns at once in the child. In the parent it returns NULL when the child has done,
 * with some signals still blocked. It then has set `*status`, unless the command is yet to run. */
kiln__proxy *kiln__start_proxy(int *status);
/* Has the parent end with a wait status, once the child exits or releases it. */
void kiln__set_status(kiln__proxy *proxy, int status);
/* Whether a signal that the caller heeds has been sent to the parent, or to its process group. */
bool kiln__was_signalled(const kiln__proxy *proxy);
/* Lets the parent end while the child goes on. */
void kiln__release_proxy(kiln__proxy *proxy);
/* Ends this process as a wait status says, by exiting or by a signal. */
_Noreturn void kiln__end_as(int status);
