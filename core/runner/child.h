/* The runner's handle on one job process (job.h). It starts the process, sends it the job, collects
 * the reply, and kills the process if it outstays its timeout or a cancellation. */
#pragma once

#include "runner/messages.h"
#include "runner/slots.h"

#include <uv.h>

typedef struct kiln__child kiln__child;

/* Called once the process has ended. `reply` is whatever the process wrote, and may be empty. */
typedef void kiln__child_callback(void *context, kiln__bytes reply);

/* Starts a job process, and hands it the lease. `job` must stay valid until the callback, which is
 * called even if the process could not be started. */
kiln__child *kiln__child_start(const kiln__store *store, const kiln__job *job,
                               kiln__slot_lease lease, kiln__tracing tracing,
                               kiln__child_callback *callback, void *context);
/* Starts a job process for a group. `unit` is the group's shared job, and `members` has a text for
 * each member's job. Both must stay valid until the callback. */
kiln__child *kiln__child_start_group(const kiln__store *store, const kiln__job *unit,
                                     kiln__bytes members, kiln__slot_lease lease,
                                     kiln__child_callback *callback, void *context);
/* Asks the process to end its steps and clean up, and kills it if it does not do so soon. */
void kiln__child_cancel(kiln__child *child);
