/* Detects that the machine has failed a step: by a full disk, a lack of memory, a resource limit or
 * a signal. Such a step might succeed next time, so its failure must not be cached as a compile
 * error.
 *
 * Seeing a system call's result costs a second stop. So the tracer normally sees only the results
 * of the few calls that can fail at any time, such as fork. It sees every result once resources are
 * scarce: when the step runs under a tight limit, or writes to a disk that is nearly full. */
#pragma once

#include "tracer/tracee.h"

/* Decides, at a step's first stop, whether resources are scarce. Later calls do nothing. */
void kiln__check_resources(const kiln__stop *at);
/* Checks the disk of `path`, which the thread is about to open for writing. */
void kiln__check_destination(const kiln__stop *at, const char *path);
/* Checks whether the store's disk has filled up. Call it when a step ends, and before a step frees
 * space. */
void kiln__check_scratch(const kiln__stop *at);
/* Looks for an unseen cause when the thread's process is about to exit with a status other than
 * 0. */
void kiln__check_failure(const kiln__stop *at);
/* Checks what the thread's system call returned. `error` is 0 if the call succeeded. */
void kiln__check_result(const kiln__stop *at, uint64_t value, int error);
/* Checks a signal that the thread is about to receive. */
void kiln__check_signal(const kiln__stop *at, int signal);
/* Checks the wait status of a thread that has ended. `thread` is NULL if it never stopped. */
void kiln__check_exit(kiln__outcome *outcome, const kiln__thread *thread, int status);
