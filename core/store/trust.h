/* Whoever can write to a cache can run code in its users. */
#pragma once

#include <stdbool.h>

/* Whether only this user, root and a group that this user is in can change or replace the store
 * at `root`, which has no links in it and need not exist yet. */
bool kiln__is_trusted(const char *root);
