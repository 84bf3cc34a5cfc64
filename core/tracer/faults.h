/* Signs that the machine has failed a step, which might therefore fare otherwise next time.
 *
 * To see a call's result costs a second stop. So it is seen for the few calls that can fail at any
 * time, such as fork, and for every call once the step is strained: under a tight limit, or writing
 * to a disk that is nearly full. */
#pragma once

#include "tracer/tracee.h"

/* Decides at a step's first stop whether it is strained. */
void kiln__survey(const kiln__stop *at);
/* The thread is about to write to `path`. */
void kiln__check_destination(const kiln__stop *at, const char *path);
/* Looks whether scratch has filled up, at a step's end and before space is freed. */
void kiln__check_scratch(const kiln__stop *at);
/* The thread's process is about to exit with a status other than 0. */
void kiln__check_failure(const kiln__stop *at);
/* Judges what the thread's call has returned; `error` is 0 if it succeeded. */
void kiln__judge_result(const kiln__stop *at, uint64_t value, int error);
/* The thread is about to be given a signal. */
void kiln__judge_signal(const kiln__stop *at, int signal);
/* A thread has ended, as `status` says. `thread` is NULL if it never stopped. */
void kiln__judge_death(kiln__outcome *outcome, const kiln__thread *thread, int status);
