/* A fork copies each page that it writes, which can add half to the cost of a small step. So a fork
 * whose step has succeeded may offer to stay, as a spare that a later call takes over.
 *
 * Whatever a step has read could stay in the fork's memory, and be missing from the next step's
 * dependencies. So the offer is taken only if the tracer has seen that the step had no dependency
 * beyond the worker's own, which every step inherits. */
#pragma once

#include "runner/worker/calls.h"

/* Notes a fork's "done" line. Returns false if no call has such a fork. */
bool kiln__note_done(kiln__line line);
/* Completes a running call that `is_done` and keeps its fork, or else tells the fork to exit. */
void kiln__answer_done(kiln__call *call);
/* Starts a queued call's step in a spare. Returns false if there is none. */
bool kiln__run_in_spare(kiln__call *call);
