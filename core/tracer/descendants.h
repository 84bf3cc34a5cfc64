/* Finds and kills the descendants of a process, using the lists of children in /proc. A process
 * group would not do, because any descendant can leave its group. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* Kills and reaps this process's children, except those for which `is_spared` is true. A subreaper
 * then inherits the grandchildren, which are ended in turn. */
void kiln__end_children(bool (*is_spared)(pid_t));
/* Kills this thread's children without reaping them. Returns false if there is no /proc. */
bool kiln__kill_children(void);
/* Whether a signal has stopped any process below `pid`. */
bool kiln__has_stopped_descendant(pid_t pid);
/* Whether a process has exited, reaped or not. It need not be a child of this one. */
bool kiln__has_exited(pid_t pid);
/* Returns a thread's process, or a process's parent. Returns 0 if `pid` is gone. */
pid_t kiln__creator_of(pid_t pid);
/* Kills a process that has not been reaped yet, and all its descendants. */
void kiln__kill_tree(pid_t pid);
