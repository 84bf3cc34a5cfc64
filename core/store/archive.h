/* A crate: one entry and its outputs, as it goes to another machine. Its facts travel apart.
 *
 *   crate  the entry's record, then a node for each name in its folder
 *   node   [name, "f", content], the same with "x" for a program, or [name, "d", node...]
 *
 * One that comes from outside may be anything, so nothing in it can name a place beyond the folder.
 */
#pragma once

#include "store/entry.h"

enum { KILN__ARCHIVE_MAX = 512 << 20 };

/* False if the entry is not one to share: a failure, not kept, or too large. */
bool kiln__pack_archive(kiln__store *store, kiln__bytes record, kiln__buffer *archive);
/* Whether a crate is well formed, and of this key. `nodes` is what follows its record. */
bool kiln__read_archive(kiln__bytes archive, kiln__digest key, kiln__entry *entry,
                        kiln__reader *nodes);
/* Publishes its entry, if the outputs are what the record says. errno is EBADMSG if the crate is at
 * fault. */
bool kiln__unpack_archive(kiln__store *store, kiln__bytes archive, kiln__digest key);
