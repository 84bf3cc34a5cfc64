/* Running one command to its end, under ptrace if asked. The caller must be a process with no other
 * children, since this reaps them all. */
#pragma once

#include "inputs/recorder.h"

#include <stdatomic.h>

typedef struct {
  char **argv, **env;
  const char *folder;
  int output, errors;
  kiln__recorder *recorder; /* NULL to run it unwatched */
} kiln__command;

/* What another thread may know of a running command. */
typedef struct {
  _Atomic pid_t pid;       /* killing this ends the command; 0 between commands */
  _Atomic pid_t stopped;   /* one of its processes that is stopped, or 0 */
  atomic_bool interrupted; /* set before killing, in case `pid` is not there yet */
} kiln__progress;

typedef struct {
  bool unwatchable; /* Watching is impossible here, and nothing was run. */
  int error;        /* why it could not be started, or 0 */
  int status;       /* as from wait */
  int signal;       /* the signal that killed any of its processes, or 0 */
  uint64_t memory;  /* the most that any one of them had resident, in bytes */
} kiln__ending;

/* Leaves none of the command's processes alive. */
kiln__ending kiln__run(const kiln__command *command, kiln__progress *progress);
