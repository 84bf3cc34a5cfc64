/* Processes as /proc names them. It may have been mounted for an outer PID namespace, where each
 * has another number, so no path in it may be made from a plain process id. */
#pragma once

#include "base/files.h"

#include <stdint.h>

/* Whether /proc shows this process at all. */
bool kiln__has_procfs(void);
/* The number in /proc of a process or thread; 0 if that cannot be told. */
pid_t kiln__procfs_number(pid_t pid);
/* The id here of what /proc calls `number`; 0 if it has gone. It must be in or below this process's
 * namespace. */
pid_t kiln__procfs_pid(pid_t number);
/* The path of an entry of a process or thread, such as "cwd". */
char *kiln__procfs_path(kiln__path path, pid_t pid, const char *name);
/* The number in /proc of the parent of what it calls `number`; 0 if that has gone. */
pid_t kiln__procfs_parent(pid_t number);
/* The number after a label in a file such as "status"; 0 if there is none. */
long kiln__procfs_field(const char *path, const char *label);
/* Calls `visit` on each mapping of a file that a "maps" file lists, and says whether that holds
 * `address`. Returns false if the list cannot be read. */
typedef void kiln__mapping_visitor(void *context, const char *file, bool holds_address);
bool kiln__procfs_mappings(const char *path, uint64_t address, kiln__mapping_visitor *visit,
                           void *context);
/* Whether this process may wait for `pid`, which then names no stranger. */
bool kiln__is_in_charge_of(pid_t pid);
