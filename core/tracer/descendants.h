/* The processes below this one, as /proc lists them. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* Kills and reaps this process's children, other than those that `is_spared`. A subreaper inherits
 * theirs in turn, and those go the same way. */
void kiln__end_children(bool (*is_spared)(pid_t));
/* Only kills them. Returns false if /proc does not list them. */
bool kiln__kill_children(void);
bool kiln__has_stopped_descendant(pid_t pid);
/* A thread's process, or a process's parent. 0 if it has gone. */
pid_t kiln__maker_of(pid_t pid);
/* Kills a process that has not been reaped, and all that are still below it. */
void kiln__kill_tree(pid_t pid);
