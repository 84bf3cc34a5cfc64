/* Whether an entry's outputs are as they were stored. */
#pragma once

#include "store/entry.h"

/* Tells by reading them, from any folder. */
bool kiln__folder_matches(const char *folder, kiln__reader outputs);
/* The same, from the entry's own. */
bool kiln__outputs_match(const kiln__store *store, const kiln__entry *entry);
/* Reads them only if their stamps have moved, or the machine has restarted, since they matched.
 * `listed` is the roster's receipt for the key, if that is at hand, or else 0. */
bool kiln__outputs_stand(const kiln__store *store, const kiln__entry *entry, uint64_t listed);
/* Whether none can have changed since `time`. */
bool kiln__outputs_predate(const kiln__store *store, const kiln__entry *entry, int64_t time);
