/* Puts back the effects of a cached command (effects.h). Each file is first written without a name,
 * so a process that is killed, or a disk that fills, leaves nothing half written. */
#pragma once

#include "cc/effects.h"
#include "store/entry.h"

/* Returns the record of a key's valid entry, which lies in `room`; or an empty one. */
kiln__bytes kiln__find_effects(kiln__snapshot *snapshot, kiln__digest key, const char *search_path,
                               kiln__buffer *room);
/* Appends the path of each of an entry's changes, as wire texts. Malformed effects have none. */
void kiln__list_changes(const kiln__store *store, const kiln__entry *entry, kiln__buffer *paths);
/* Makes an entry's changes in `folder`, which is the current one, and prints its output. Returns
 * the wait status to end with. Returns -1 if the command must be run instead, as when the effects
 * are damaged, or the command would write through a link that is in the way. */
int kiln__restore(kiln__store *store, const kiln__entry *entry, const char *folder);
