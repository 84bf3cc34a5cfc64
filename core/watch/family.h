/* The processes below this one, as /proc lists them. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* Kills and reaps this process's children, other than those that `is_spared`. A subreaper inherits
 * theirs in turn, and those go the same way. */
void kiln__end_children(bool (*is_spared)(pid_t));
bool kiln__has_stopped_descendant(pid_t pid);
/* 0 if the process has gone. */
pid_t kiln__parent_of(pid_t pid);
