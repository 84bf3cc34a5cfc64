/* Decides whether a cache folder is safe to use. kiln loads code from the cache, so whoever can
 * write there can run code in every process that uses it. */
#pragma once

#include <stdbool.h>

/* Whether the store at `root` can be changed or replaced only by this user, by root, and by a group
 * that this user is in. `root` must have no links in it, and need not exist yet. */
bool kiln__is_trusted(const char *root);
