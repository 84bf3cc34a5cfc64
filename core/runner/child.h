/* The runner's handle on one job process (job.h). It sends the process a job, collects the reply,
 * and kills the process if it outstays its timeout or a cancellation. A process that has finished a
 * job is kept for a short while, and is given the next. */
#pragma once

#include "runner/messages.h"
#include "runner/slots.h"

#include <uv.h>

typedef struct kiln__child kiln__child;

/* Called once the job has ended. `reply` is empty if the process died without giving one. */
typedef void kiln__child_callback(void *context, kiln__bytes reply);

/* Gives a job and its lease to a job process. `job` must stay valid until the callback, which is
 * called even if the process could not be started. */
kiln__child *kiln__child_start(const kiln__store *store, const kiln__job *job,
                               kiln__slot_lease lease, kiln__tracing tracing,
                               kiln__child_callback *callback, void *context);
/* Gives a group to a job process. `unit` is the group's shared job, and `members` has a text for
 * each member's job. Both must stay valid until the callback. */
kiln__child *kiln__child_start_group(const kiln__store *store, const kiln__job *unit,
                                     kiln__bytes members, kiln__slot_lease lease,
                                     kiln__child_callback *callback, void *context);
/* Has `on_note` called with each note of the process's present job, and with `context`. */
void kiln__child_hear_notes(kiln__child *child, kiln__child_callback *on_note, void *context);
/* Asks the process to end its steps and clean up, and kills it if it does not do so soon. */
void kiln__child_cancel(kiln__child *child);
/* Ends the processes that have no job. */
void kiln__dismiss_idle_children(void);
