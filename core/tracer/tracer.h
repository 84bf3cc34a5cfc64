/* Running a command, under ptrace if asked. The caller must be a process with no other children,
 * since this reaps them all. */
#pragma once

#include "deps/recorder.h"
#include "tracer/outcome.h"

#include <stdatomic.h>

typedef struct {
  char **argv, **env;
  const char *folder;
  int streams[4], stream_count; /* its descriptors, from 0 */
  bool traced;
} kiln__command;

/* A command that has been started. Starts as {0}. */
typedef struct {
  pid_t pid;
  int channel;
  bool traced, saw_call, has_ended;
  pid_t stopped;        /* one of its processes that is stopped, or 0 */
  pid_t born;           /* the process or thread that the last event made, or 0 */
  kiln__buffer threads; /* a kiln__thread for each that has stopped and still lives */
  kiln__outcome outcome;
} kiln__process;

/* If it cannot be started, `pid` is not above 0. */
void kiln__start(kiln__process *process, const kiln__command *command);
/* Waits for one event of process `pid` (-1 for any) in the command's tree. What that touches is
 * noted in `recorder`, and how it ends in `ending`. */
void kiln__follow_one(kiln__process *process, pid_t pid, kiln__recorder *recorder,
                      kiln__outcome *outcome);
/* Leaves none of its processes alive. */
kiln__outcome kiln__finish(kiln__process *process);

/* What another thread may know of a running command. */
typedef struct {
  _Atomic pid_t pid;       /* killing this ends the command; 0 between commands */
  _Atomic pid_t stopped;   /* as above */
  atomic_bool interrupted; /* set before killing, in case `pid` is not there yet */
} kiln__progress;

/* Starts a command, follows it to its end, and finishes it. */
kiln__outcome kiln__run(const kiln__command *command, kiln__recorder *recorder,
                        kiln__progress *progress);
