/* The presence filter says whether a key is likely to have an entry, for one read and no lock.
 * A request that is likely to hit can wait to be looked up with its batch, while a likely miss asks
 * the index at once, so that its build starts early. The filter decides only when the index is
 * asked, so a wrong answer costs time and nothing else.
 *
 * The file is a sparse table of 2^19 slots of 64 bits. The low bits of a key's first 64 choose its
 * slot, and the slot's top 16 bits hold the top 16 of those. The rest of a slot is ignored, and an
 * empty slot is 0. Where two keys share a slot, the later one wins. */
#pragma once

#include "base/hash.h"

#include <sys/types.h>

typedef struct {
  int fd; /* -1 if the file is not open, and then the filter has no keys */
} kiln__presence;

/* Makes `fd` the filter's file, and closes any earlier one. -1 leaves it with none. */
void kiln__presence_set_file(kiln__presence *filter, int fd);
bool kiln__presence_has(const kiln__presence *filter, kiln__digest key);
void kiln__presence_add(const kiln__presence *filter, kiln__digest key);
void kiln__presence_remove(const kiln__presence *filter, kiln__digest key);
/* Removes all keys, which frees the file's blocks. Lookups add back the keys that they find. */
void kiln__presence_clear(const kiln__presence *filter);
