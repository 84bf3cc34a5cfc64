/* Adds entries to the store, and removes single entries. An entry's outputs are written in a
 * scratch folder and renamed into place before the entry is indexed. So a reader never finds a
 * half-written entry, even after a crash. */
#pragma once

#include "store/entry.h"

/* Makes a finished folder of outputs read-only, and returns its size on disk. */
uint64_t kiln__make_read_only(const kiln__store *store, const char *folder);
/* Moves a read-only folder of outputs into the store, and indexes its entry. `manifest` is the
 * first of the entry's manifests, or {0} if that need not be stored.
 *
 * It succeeds once the outputs are in place. If the index cannot be written, entry->source becomes
 * KILN__UNCACHED. If the entry's place is taken by something that can be neither used nor removed,
 * the entry gets another variant. */
bool kiln__publish(kiln__store *store, kiln__entry *entry, const char *folder,
                   kiln__bytes manifest);
/* Indexes an entry whose folder is in place, evicting others if the disk is full. */
bool kiln__index_entry(kiln__store *store, const kiln__entry *entry, kiln__bytes manifest);
/* Records, for `kiln explain`, a run that has left no outputs to keep. The entry becomes a
 * tombstone with no folder, in place of any earlier one of its id. */
void kiln__note_uncached(kiln__store *store, const kiln__entry *entry);
/* Deletes an entry and its folder. No other process may be using the entry. */
void kiln__delete_entry(kiln__store *store, kiln__entry_id id);
/* Stops serving an entry whose outputs are damaged, and counts the damage in store->repairs. */
void kiln__invalidate(kiln__store *store, kiln__entry_id id);
