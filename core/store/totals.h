/* Keeps a running total of the store's bytes and entries, so that checking the size limits after a
 * build takes one read and no scan. Each eviction recounts the store and corrects the total.
 *
 * The table KILN__TOTALS has one record, with an empty key. Its value is a kiln__totals: three
 * 64-bit integers in the machine's byte order. */
#pragma once

#include "store/entry.h"

typedef struct {
  uint64_t bytes, entries;
  /* No process starts an eviction before this time, in nanoseconds since 1970. Either another
   * process is evicting, or all that is left is pinned. */
  int64_t rest_until;
} kiln__totals;

/* Reads the totals in a transaction of its own. Returns false if the store has not been counted
 * yet. */
bool kiln__read_totals(kiln__store *store, kiln__totals *totals);
/* Returns how many bytes a blob in the index counts for. */
uint64_t kiln__blob_bytes(kiln__bytes value);
/* Stores a blob in the index and adds it to the totals, in a transaction of its own. */
bool kiln__put_blob(kiln__store *store, kiln__digest name, kiln__bytes value);

/* The functions below must be called within a transaction. */
bool kiln__get_totals(kiln__index *index, kiln__totals *totals);
void kiln__put_totals(kiln__index *index, const kiln__totals *totals);
/* Adds an entry of this size to the totals if `entries` is 1, or subtracts it if `entries` is
 * -1. */
void kiln__add_to_totals(kiln__index *index, int entries, uint64_t bytes);
/* Deletes an entry's record from a table, and subtracts the entry from the totals. Returns whether
 * the record existed. The entry's folder stays until it is built again or the next eviction
 * runs. */
bool kiln__forget(kiln__index *index, kiln__table table, kiln__entry_id id);
