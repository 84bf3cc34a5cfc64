/* Which file a loaded library came from. The cost does not grow with how many are loaded. */
#pragma once

#include "loader/library.h"

/* Whether what is loaded is the file that is now at `path`; true if nothing is there. */
bool kiln__is_image_of(const struct link_map *loaded, const char *path);
