/* The runner's keepers (keeper.h): one for each worker that its jobs have named. */
#pragma once

#include "runner/messages.h"

/* The line to the keeper of one of a job's workers, started if need be; -1 if that is none, or that
 * cannot be. It stays the runner's. `on_killed` is told of a keeper that a signal has ended. */
int kiln__keeper_line(const kiln__store *store, const kiln__job *job, kiln__reader worker,
                      void on_killed(pid_t));
bool kiln__is_keeper(pid_t pid);
/* Each ends once its last job has. */
void kiln__dismiss_keepers(void);
