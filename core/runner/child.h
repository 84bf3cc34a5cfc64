/* The runner's handle on one job process. */
#pragma once

#include "runner/messages.h"
#include "runner/slots.h"

#include <uv.h>

typedef struct kiln__child kiln__child;

/* Called once the process has ended. `answer` is what it wrote, perhaps nothing. */
typedef void kiln__child_callback(void *context, kiln__bytes answer);

/* Takes over the ticket. `job` must last until the callback, which comes even if the process could
 * not be started. */
kiln__child *kiln__child_start(const kiln__store *store, const kiln__job *job, kiln__ticket ticket,
                               kiln__tracing tracing, kiln__child_callback *callback,
                               void *context);
/* Asks it to end its steps and clear up, and kills it if it does not. */
void kiln__child_cancel(kiln__child *child);
