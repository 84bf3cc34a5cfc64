/* Telling what kiln has made from what it has not. The cache folder may be any folder, named by
 * mistake, so nothing in it is deleted or replaced unless it has kiln's own form. */
#pragma once

#include "store/entry.h"

/* Whether a name in objects/ is an entry's, and if so whose. */
bool kiln__is_object_name(const char *name, kiln__entry_id *id);
/* Whether a name in live/ is a process's, followed by `suffix`. */
bool kiln__is_liveness_name(const char *name, const char *suffix);
/* Whether the store's root is a store's, however damaged; or has nothing in the way of a new one.
 */
bool kiln__may_move_in(const kiln__store *store);
