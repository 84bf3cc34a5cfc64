/* Detects a stale library in the process. The dynamic loader knows a library by its name, and
 * reuses whatever is already loaded under that name, even if it is an older build or comes from
 * another folder.
 *
 * The system's C, C++ and OpenMP runtimes are exempt. A process has one copy of each for life, and
 * their symbols are versioned, so the loader itself rejects a library that needs a newer copy. */
#pragma once

#include "loader/library.h"

/* Whether `library` differs from the file that is now at `path`. `path` is the path or the bare
 * name by which the library was opened. */
bool kiln__is_outdated(const kiln__library *library, const char *path);
/* Whether any library that `library` needs, directly or not, differs from the file that a new
 * process would load. If so, `path` receives the path of that file. */
bool kiln__find_outdated(const kiln__library *library, kiln__path path);
/* Opens a library in the store. Its file may have been replaced, as after damage, while the old
 * file is still loaded. The new file is then loaded beside the old one. */
bool kiln__open_current(kiln__library *library, const char *path, kiln__path error);
