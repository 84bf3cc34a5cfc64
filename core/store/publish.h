/* Adding entries to the store, and withdrawing them. */
#pragma once

#include "store/entry.h"

/* Makes a finished folder of outputs read-only, and returns its size on disk. */
uint64_t kiln__make_read_only(const kiln__store *store, const char *folder);
/* Moves a sealed folder into place and indexes its entry, with the set of facts that is new in it
 * (the first of its inputs), unless that is {0}. Succeeds if the outputs are in place, even with no
 * index to write; the entry then loses its basis. Where its place is taken by what can be neither
 * used nor removed, it gets another variant. */
bool kiln__publish(kiln__store *store, kiln__entry *entry, const char *folder,
                   kiln__bytes manifest);
/* Removes an entry that nobody else can be using, and its folder. */
void kiln__delete_entry(kiln__store *store, kiln__entry_id id);
/* Notes that an entry's outputs are damaged. It is served no more. */
void kiln__invalidate(kiln__store *store, kiln__entry_id id);
