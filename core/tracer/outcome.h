/* Describes how a command, or one job of a warm worker, ended. The runner uses this to tell a
 * compile error, which can be cached, from a failure of the machine, which cannot. The structure
 * starts as {0}. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
  bool untraceable;        /* Tracing is impossible here, and nothing was run. */
  bool resists_tracing;    /* It used ptrace or a privileged program, which fail when traced. */
  int error;               /* the errno with which it failed to start, or 0 */
  int status;              /* its wait status */
  int signal;              /* a signal that any of its processes died of or caught, or 0 */
  int crash;               /* a signal that makes even a success uncacheable, or 0 */
  int shortage;            /* the errno of a call that lacked a resource, such as ENOSPC; or 0 */
  bool is_short_elsewhere; /* That call wrote to a disk other than the store's. */
  uint64_t memory;         /* the peak resident size of its largest process, in bytes */

  /* The rest is private to the tracer. */
  bool has_checked_resources; /* kiln__check_resources has run. */
  bool sees_all_results;  /* Resources are scarce, so every call's result is checked (faults.h). */
  bool has_sent_kill;     /* One of its processes has sent SIGKILL. */
  bool has_public_socket; /* It has bound a Unix socket that other programs can reach. */
} kiln__outcome;
