/* Recognises network file systems. The index is unsafe on them, because it relies on flock and on a
 * shared mapping. A volume of a gVisor sandbox counts as one too. */
#pragma once

#include <stdbool.h>

/* Whether a path is on a network file system, or would be if it were made. */
bool kiln__is_on_network(const char *path);
