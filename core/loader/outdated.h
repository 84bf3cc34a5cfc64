/* The dynamic loader knows a library by its name, and reuses whatever is loaded under it: an older
 * build, or another folder's. This finds where that has happened. The system's own libraries are
 * exempt, as a process keeps those for life. */
#pragma once

#include "base/map.h"
#include "loader/library.h"

/* `verified` starts as {0}, and spares later calls from reading /proc. */

/* Whether what is loaded is the file that is now at `path`. */
bool kiln__is_image_of(kiln__map *verified, const struct link_map *loaded, const char *path);
/* Looks, among all that a library needs, for one that is not the file a new process would load, and
 * gives that file's path. */
bool kiln__find_outdated(kiln__map *verified, const kiln__library *library, kiln__path path);
