/* Deletes the index records that belong to no entry any more: manifests, plan summaries and
 * timeline records. Entries share these records, so eviction cannot delete them along with an
 * entry.
 *
 * The collector marks and sweeps in many short transactions, while other processes go on
 * publishing. A new entry may land in a part of the index that has already been marked. So
 * publishing also writes to the table KILN__NEEDS, and the sweep spares whatever was needed after
 * the collection began:
 *
 *   key   = a manifest's id (16 bytes)
 *   value = the time, in nanoseconds since 1970 (8 bytes, in the machine's order) */
#pragma once

#include "store/entry.h"
#include "store/pass.h"

/* Records that an entry needs its manifests now: its own, and those of a prerequisite that it was
 * built on. Call it within the transaction that adds the entry. */
void kiln__note_needs(kiln__index *index, const kiln__entry *entry);
/* Deletes the records that no entry needs, and limits the size of the digest cache. */
void kiln__collect_garbage(kiln__pass *pass);
