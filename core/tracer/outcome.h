/* How a command, or one job of a warm worker, has fared. Starts as {0}. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
  bool untraceable;        /* Watching is impossible here, and nothing was run. */
  bool resists_tracing;    /* It used ptrace or a privileged program, which fail under a tracer. */
  int error;               /* why it could not be started, or 0 */
  int status;              /* as from wait */
  int signal;              /* one that killed any of its processes, or that one caught; or 0 */
  int crash;               /* such a signal that puts even a success in doubt, or 0 */
  int shortage;            /* the error of a call that the machine failed, such as ENOSPC; or 0 */
  bool is_short_elsewhere; /* That call wrote to another disk than the store's. */
  uint64_t memory;         /* the most that any one of its processes had resident, in bytes */

  /* The rest is the tracer's own. */
  bool is_surveyed, is_strained; /* see faults.h */
  bool has_sent_kill;
  bool has_public_socket; /* It has bound a Unix socket where others can reach it. */
} kiln__outcome;
