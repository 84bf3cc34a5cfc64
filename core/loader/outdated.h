/* The dynamic loader knows a library by its name, and reuses whatever is loaded under it: an older
 * build, or another folder's. This finds where that has happened. The system's copies of the C, C++
 * and OpenMP runtimes are exempt: a process has one of each for life, and their symbols have
 * versions, so the loader itself refuses what needs a newer one. */
#pragma once

#include "loader/library.h"

/* Whether a library is not the file that is now at the path, or has the name, it was opened by. */
bool kiln__is_outdated(const kiln__library *library, const char *path);
/* Looks, among all that a library needs, for one that is not the file a new process would load, and
 * gives that file's path. */
bool kiln__find_outdated(const kiln__library *library, kiln__path path);
/* Opens a path in the store. If its file has been replaced, as after damage, while the old one is
 * loaded, this loads the new one beside it. */
bool kiln__open_current(kiln__library *library, const char *path, kiln__path error);
