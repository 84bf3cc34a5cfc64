/* The tree of a supervisor's child workers. A call goes down the tree by its preloads, and a child
 * is started where there is none. Preloads affect only speed, so a child that fails is skipped. */
#pragma once

#include "runner/worker/calls.h"

/* Ends a child worker's descendants. The steps that they were running count as killed. A call that
 * was waiting starts again if it `can_skip` the child. Otherwise it gives up its preloads, since a
 * new child might end in the same way. */
void kiln__release_calls(kiln__call *server, bool can_skip);
/* Kills a child worker that has started. Its call ends once the process has. */
void kiln__kill_child(kiln__call *server);
/* Whether a child worker may serve a call. One that started after the call arrived cannot be stale.
 */
bool kiln__is_child_current(kiln__call *server, const kiln__call *call);
/* Takes a call to the child worker for its next preload, or else skips that preload. */
void kiln__descend(kiln__call *call);
/* Retires a call's server, which first finishes its running steps, and starts the call again. */
void kiln__leave_stale_child(kiln__call *call);
/* Notes that a child has said "ready". An ancestor's preload may have remembered its own HOME, and
 * this child may have written there. That would make every step uncacheable, so the ancestor's
 * preload is then skipped. */
void kiln__note_child_ready(kiln__call *server);
/* Returns a child worker that nothing uses and that should end, or NULL. One that is still loading
 * has lost its callers, and may be hung. */
kiln__call *kiln__unwanted_child(void);
kiln__call *kiln__first_child_of_root(void);
