/* The timeline lists builds from the newest, for each backend and for each kernel's name, so that
 * an explanation finds a plan's neighbours without reading the whole index. It is only a guide: it
 * may list what has gone, and lack what an older kiln built. The backend "" lists those of all
 * backends, and also the results that were not kept.
 *
 * A record has no value. Its key is 8 bytes of a hash of the backend and name, the time of the
 * build, inverted and with its high byte first, and the entry's key. */
#pragma once

#include "store/entry.h"

/* Lists an entry, within a write transaction. */
void kiln__timeline_add(kiln__index *index, const kiln__entry *entry);
/* A kiln__record_visitor, for an index: whether the entry that a record lists is still there. */
bool kiln__timeline_is_valid(void *index, kiln__bytes key, kiln__bytes value);

/* Puts the keys of up to `limit` builds by `like`'s backend, and with its name unless that is "",
 * from its time backwards. Keys that have summaries make up a backend's number, for the sake of
 * what the timeline lacks. A key may come twice. */
void kiln__neighbours(kiln__store *store, const kiln__entry *like, size_t limit,
                      kiln__buffer *keys);
