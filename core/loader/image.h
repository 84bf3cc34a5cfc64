/* Checks whether a loaded library still corresponds to a file on disk, which may have been replaced
 * since. The usual cost does not grow with the number of loaded libraries. */
#pragma once

#include "loader/library.h"

/* Whether `loaded` was mapped from the file that is now at `path`. It is also true if no file is
 * there. */
bool kiln__is_image_of(const struct link_map *loaded, const char *path);
