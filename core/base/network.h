/* Telling a network file system, where the index would be unsafe. */
#pragma once

#include <stdbool.h>

/* Whether a path is on one, or would be if it were made. */
bool kiln__is_on_network(const char *path);
