/* Reads about processes in /proc. In a container, /proc may have been mounted for an outer PID
 * namespace, where each process has a different id. So a path in /proc must never be built from a
 * plain process id.
 *
 * Below, a "pid" is an id in this process's namespace, and a "number" is the name that /proc
 * uses. */
#pragma once

#include "base/files.h"

#include <stdint.h>

/* Whether /proc shows this process at all. */
bool kiln__has_procfs(void);
/* Converts the pid of a process or thread to its number. Returns 0 if the number cannot be
 * found. */
pid_t kiln__procfs_number(pid_t pid);
/* Converts a number to its pid. Returns 0 if the process is gone. The process must be in this
 * process's namespace or in one below it. */
pid_t kiln__procfs_pid(pid_t number);
/* Gives the path of a process's or thread's file in /proc, such as "cwd". */
char *kiln__procfs_path(kiln__path path, pid_t pid, const char *name);
/* Returns the number of a process's parent, or 0 if the process is gone. */
pid_t kiln__procfs_parent(pid_t number);
/* Returns the integer that follows "label:" in a file such as "status", or 0 if there is none. */
long kiln__procfs_field(const char *path, const char *label);
/* A visitor gets the path of a mapped file, and whether the mapping contains `address`. */
typedef void kiln__mapping_visitor(void *context, const char *file, bool holds_address);
/* Calls `visit` on each mapped file in the "maps" file at `path`, and again for the mapping that
 * holds `address`. Returns false if the "maps" file cannot be read. */
bool kiln__procfs_mappings(const char *path, uint64_t address, kiln__mapping_visitor *visit,
                           void *context);
/* Whether this process is the parent or tracer of `pid`. If so, the id has not been reused for an
 * unrelated process. */
bool kiln__can_wait_for(pid_t pid);
/* Whether a file is the program that this process runs. */
bool kiln__is_this_program(const struct stat *file);
