/* Logs: files that are only ever added to, and that eviction leaves alone. The kernel keeps each
 * addition in one piece, so writers need no lock; a reader skips one that a crash cut short. */
#pragma once

#include "store/store.h"

/* Adds to v1/logs/KIND/NAME, making it if need be. */
bool kiln__log(const kiln__store *store, const char *kind, const char *name, kiln__bytes text);
