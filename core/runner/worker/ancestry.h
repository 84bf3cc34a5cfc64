/* Which of a watched worker's children each of its processes and threads descends from. This is
 * noted at birth: a process can leave its group, and /proc forgets the parent of an orphan. */
#pragma once

#include "base/buffer.h"

#include <sys/types.h>

/* The trunk is all that was started before the worker was ready, such as a script that wraps it. A
 * branch is a later child of the trunk, with all below it, and is named by that child's id. */
enum { KILN__TRUNK = 0, KILN__FELLED = -1 /* what a job left behind */ };

/* Starts with `worker` set and all else zero. */
typedef struct {
  pid_t worker, newest_branch;
  bool is_ready;
  kiln__buffer members;
} kiln__lineage;

/* The branch of a process that has an event waiting. */
pid_t kiln__branch_of(kiln__lineage *lineage, pid_t pid);
/* Called once that event has been followed, with the process that it made, or 0. */
void kiln__lineage_update(kiln__lineage *lineage, pid_t pid, pid_t born);
/* Kills all of a branch, and any that are yet to be born of it. */
void kiln__fell(kiln__lineage *lineage, pid_t branch);
