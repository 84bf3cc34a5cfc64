/* Puts back the changes of a cached command (effects.h). Each file is first written without a name,
 * so a process that is killed, or a disk that fills, leaves nothing half written. */
#pragma once

#include "cc/effects.h"
#include "store/entry.h"

/* Maps an entry's effects, for the life of the process. If they are damaged, it invalidates the
 * entry and returns false. */
bool kiln__load_effects(kiln__store *store, const kiln__entry *entry, kiln__effects *effects);
/* Makes the changes in `folder`, which is the current one. Returns false if the command must be run
 * instead, as when it would write through a link that is in the way. */
bool kiln__restore(kiln__store *store, kiln__reader changes, const char *folder);
