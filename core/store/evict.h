/* Keeping the store within its bounds: least recently used out first, held keys never. */
#pragma once

#include "store/totals.h"

typedef struct {
  uint64_t bytes, entries;
} kiln__bounds;

#define KILN__UNBOUNDED ((kiln__bounds){UINT64_MAX, UINT64_MAX})

/* Evicts down to `bounds`, and drops whatever no entry needs. Takes time linear in the store, but
 * holds the index only for moments, and never while it deletes. */
bool kiln__prune(kiln__store *store, kiln__bounds bounds);
/* Prunes if the store has outgrown `bounds`, and by enough that this is rare. */
void kiln__keep_within(kiln__store *store, kiln__bounds bounds);
/* Takes a folder out of the store in one step, and deletes it. */
void kiln__discard(kiln__store *store, const char *folder);
