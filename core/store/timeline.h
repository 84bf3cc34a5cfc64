/* The timeline lists recent builds, newest first, for each backend and for each kernel name. It
 * lets `kiln explain` find the earlier builds to compare a request with, without reading the whole
 * index. It is only a guide: it may list entries that are gone, and lack those that an older kiln
 * built.
 *
 * Its records are in the table KILN__TIMELINE. They have no value:
 *
 *   key   = group age entry
 *   group = 8 bytes: a hash of a backend and a name; the name "" stands for every name
 *   age   = 8 bytes: the bits of the entry's `created`, inverted, high byte first
 *   entry = 16 bytes: the entry's cache key
 *
 * LMDB sorts keys by their bytes, so a group's builds are adjacent and the newest comes first. The
 * backend "" lists the builds of every backend, and is the only one to list uncacheable results. */
#pragma once

#include "store/entry.h"

/* These add an entry to the timeline and remove one, within a write transaction. */
void kiln__timeline_add(kiln__index *index, const kiln__entry *entry);
void kiln__timeline_remove(kiln__index *index, const kiln__entry *entry);
/* Whether the entry that a timeline record lists still exists. This is a kiln__record_visitor whose
 * context is the index. */
bool kiln__timeline_is_valid(void *index, kiln__bytes key, kiln__bytes value);

/* Appends to `keys` the cache keys of up to `limit` builds, going back in time from like->created.
 * The builds have like->backend, and like->name unless that is "". For a whole backend, any
 * shortfall is filled with keys that have plan summaries, since the timeline may be incomplete. A
 * key may appear twice. */
void kiln__neighbours(kiln__store *store, const kiln__entry *like, size_t limit,
                      kiln__buffer *keys);
