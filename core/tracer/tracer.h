/* Runs a command and finds out which files it depends on, without any help from the command. A
 * seccomp filter (filter.h) stops the command's processes at each system call that names a path.
 * This process, as their ptrace tracer, passes the path to the recorder and lets the call go on. A
 * command can also be run untraced.
 *
 * The caller must have no other children, because the tracer reaps them all. */
#pragma once

#include "deps/recorder.h"
#include "tracer/affinity.h"
#include "tracer/command.h"
#include "tracer/outcome.h"

#include <stdatomic.h>

/* A command that has been started, with all its descendants. The structure starts as {0}. */
typedef struct {
  pid_t pid;
  int channel; /* a socket that releases the child, and brings back the errno of a failed exec */
  void *stack; /* the child's, until it calls exec */
  bool traced, saw_call, has_ended;
  pid_t stopped;        /* a process that a signal has stopped, or 0 */
  pid_t born;           /* the process or thread that the last event created, or 0 */
  int64_t idle_since;   /* when the tracer began to poll for the next event, or 0 */
  kiln__buffer threads; /* a kiln__thread for each live thread that the tracer has seen */
  kiln__outcome outcome;
  kiln__affinity *affinity; /* NULL unless the caller ends each burst, with kiln__burst_goes_on */
} kiln__process;

/* Starts a command. On failure process->pid is not above 0. */
void kiln__start(kiln__process *process, const kiln__command *command);
/* Waits for one event in the command's process tree, and handles it. `pid` is the process to wait
 * for, or -1 for any. The paths that the process uses go to `recorder`, and its failures go to
 * `outcome`. */
void kiln__follow_one(kiln__process *process, pid_t pid, kiln__recorder *recorder,
                      kiln__outcome *outcome);
/* Call this when no event is waiting. Returns true if the caller should look again at once. If none
 * has come for a while, it ends the burst of stops and returns false. */
bool kiln__burst_goes_on(kiln__process *process);
/* Kills whatever is left of the command's process tree, and returns the outcome. */
kiln__outcome kiln__finish(kiln__process *process);

/* The state of a running command, for another thread to read and to interrupt. */
typedef struct {
  _Atomic pid_t pid;       /* the process to kill to end the command, or 0 between commands */
  _Atomic pid_t stopped;   /* a process that a signal has stopped, or 0 */
  atomic_bool interrupted; /* Set this before killing, in case `pid` is not set yet. */
} kiln__progress;

/* Starts a command, and follows it until its first process exits. A command that runs in place and
 * resists tracing is killed at once, unless it has used an inherited descriptor. */
void kiln__follow_command(kiln__process *process, const kiln__command *command,
                          kiln__recorder *recorder, kiln__progress *progress);
/* Follows the descendants of a command that has exited, and returns whether any is still alive.
 * With `waits`, it goes on until none is. */
bool kiln__follow_descendants(kiln__process *process, kiln__recorder *recorder, bool waits);
/* Starts a command, follows it until it exits, and finishes it. */
kiln__outcome kiln__run(const kiln__command *command, kiln__recorder *recorder,
                        kiln__progress *progress);
