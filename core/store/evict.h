/* Keeps the store within its limits on bytes and entries. Eviction removes the least recently used
 * entries first, and never an entry whose key a live process has pinned.
 *
 * Other processes go on looking up and publishing while one evicts. So eviction holds the index
 * only for short transactions, and never while it deletes files. */
#pragma once

#include "store/totals.h"

typedef struct {
  uint64_t bytes, entries;
} kiln__bounds;

#define KILN__UNBOUNDED ((kiln__bounds){UINT64_MAX, UINT64_MAX})

/* Evicts until the store is within `bounds`, and deletes whatever no entry needs. It takes time in
 * proportion to the size of the store. Returns false if it could not finish. */
bool kiln__prune(kiln__store *store, kiln__bounds bounds);
/* Prunes if the store exceeds `bounds`. It prunes to 90% of them, so that pruning is rare. */
void kiln__keep_within(kiln__store *store, kiln__bounds bounds);
/* Deletes a folder of the store. It renames the folder first, so that nobody sees it half
 * deleted. */
void kiln__discard(kiln__store *store, const char *folder);
