/* Checks that an entry's outputs are still what was stored, by hashing them. A stat hash would not
 * do, because a failing disk changes no timestamp. */
#pragma once

#include "store/entry.h"

/* Whether the file or folder at `path` has this digest. */
bool kiln__output_matches(const char *path, kiln__digest digest);
/* Whether `folder` has every one of `outputs`, a list of [name digest] as in an entry. */
bool kiln__folder_matches(const char *folder, kiln__reader outputs);
/* Whether the entry's own folder has all its outputs. */
bool kiln__outputs_match(const kiln__store *store, const kiln__entry *entry);
