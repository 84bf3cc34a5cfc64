/* The job process handles one cache miss. It reads a job from standard input and looks it up once
 * more. Then it builds the job, publishes the result in the store, and writes a reply to standard
 * output (messages.h). Each job has a process of its own because that process is the steps' tracer
 * and holds their slot: however it ends, the kernel ends the steps and frees the slot.
 *
 * A job process may instead handle a group. It then reads a text for each member's job, runs their
 * shared unit once, and builds each member from the unit's outputs. It writes a text for each
 * member in the same order, with the member's reply, or empty if the member is to be built alone. A
 * group never reports a failure, because only a plan's own steps define one. */
#pragma once

#include "runner/messages.h"

/* The descriptors that a job process inherits from the runner. Any of them may be closed. */
enum {
  KILN__SLOT_LEASE_FD = 3,
  KILN__SUPERVISOR_FD,          /* the channel for the plan's worker */
  KILN__SHORTCUT_SUPERVISOR_FD, /* the channel for the shortcut's worker */
};

/* Returns the exit status. `folder` is the cache folder, `helper` is the path of kiln-runner, and
 * `slot` is the number of the leased slot, or 0 for none. */
int kiln__job_main(const char *folder, const char *helper, unsigned slot, kiln__tracing tracing,
                   bool is_group);
