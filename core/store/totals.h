/* The count of what the store holds, and taking an entry out of it. */
#pragma once

#include "store/entry.h"

typedef struct {
  uint64_t bytes, entries;
  /* Nobody starts to evict before this time: another is doing so, or all that is left is held. */
  int64_t rest_until;
} kiln__totals;

/* Returns false if nothing has been counted yet. */
bool kiln__read_totals(kiln__store *store, kiln__totals *totals);
/* What a script's value counts for, in the index. */
uint64_t kiln__blob_bytes(kiln__bytes value);
/* Stores such a value, and counts it in. */
bool kiln__put_blob(kiln__store *store, kiln__digest name, kiln__bytes value);

/* The rest are called within a transaction. */
bool kiln__get_totals(kiln__index *index, kiln__totals *totals);
void kiln__put_totals(kiln__index *index, const kiln__totals *totals);
/* Counts an entry in (1) or out (-1). */
void kiln__add_to_totals(kiln__index *index, int entries, uint64_t bytes);
/* Drops an entry's record from a table, and counts it out. Returns whether it was there. Its folder
 * goes when it is built again, or at the next pruning. */
bool kiln__forget(kiln__index *index, kiln__table table, kiln__entry_id id);
