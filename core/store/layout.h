/* Recognises the files that kiln has made. The user may name any folder as the cache by mistake, so
 * kiln deletes or replaces nothing there unless its name and content have kiln's own form. */
#pragma once

#include "base/hash.h"

/* Identifies an entry, and names its folder: objects/KEY-VARIANT, each part in hexadecimal. */
typedef struct {
  kiln__digest key, variant;
} kiln__entry_id;

/* Whether a name in objects/ is that of an entry's folder. If so, `id` receives the entry's id. */
bool kiln__is_object_name(const char *name, kiln__entry_id *id);
/* Whether `root` may be used as a store's v1 folder. It may if it already is one, however damaged,
 * or if none of the user's files has a name that a store needs. */
bool kiln__may_be_store(const char *root);
