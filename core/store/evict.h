/* Keeping the store within its bounds: least recently used out first, held keys never. */
#pragma once

#include "store/store.h"

typedef struct {
  uint64_t bytes, entries;
} kiln__bounds;

#define KILN__UNBOUNDED ((kiln__bounds){UINT64_MAX, UINT64_MAX})

typedef struct {
  uint64_t bytes, entries;
  int64_t rest_until; /* Where what is held exceeds the bounds, pruning rests between tries. */
} kiln__totals;

/* Counts an entry in (1) or out (-1), within a write transaction. */
void kiln__add_to_totals(kiln__index *index, int entries, uint64_t bytes);
/* Returns false if nothing has been counted yet. */
bool kiln__read_totals(kiln__store *store, kiln__totals *totals);
/* Evicts down to `bounds`, and drops whatever no entry needs. Takes time linear in the store. */
bool kiln__prune(kiln__store *store, kiln__bounds bounds);
/* Prunes if the store has outgrown `bounds`, and by enough that this is rare. */
void kiln__keep_within(kiln__store *store, kiln__bounds bounds);
/* Takes a folder out of the store in one step. It is deleted with the trash, or else with
 * the rest of this process's scratch. */
void kiln__discard(kiln__store *store, const char *folder);
void kiln__empty_trash(kiln__store *store);
