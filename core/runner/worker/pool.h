/* The runner keeps a pool of supervisors (supervisor.h), one for each distinct worker that its jobs
 * name, so that a worker stays warm from one job to the next. The pool has a fixed size. */
#pragma once

#include "runner/messages.h"

/* Returns the channel to the supervisor of `worker`, and starts that supervisor if need be. Returns
 * -1 if `worker` is empty or the supervisor cannot be started. The pool still owns the descriptor.
 * `on_killed` is called if a signal ends the supervisor. */
int kiln__supervisor_channel(const kiln__store *store, const kiln__job *job, kiln__reader worker,
                             void on_killed(pid_t));
bool kiln__is_supervisor(pid_t pid);
/* Lets every supervisor exit as soon as its last job has ended. */
void kiln__dismiss_supervisors(void);
