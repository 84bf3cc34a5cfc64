/* The roster says whether a key is likely to have an entry, for one read and no lock. That only
 * decides when the index is asked, so a wrong answer costs time and nothing else.
 *
 * The file is a sparse table of 64-bit slots. Some bits of a key choose its slot, whose top 16 bits
 * hold others; the rest of a slot is ignored. Where two keys meet, the later wins. */
#pragma once

#include "store/store.h"

/* Opens store->roster, in place of any that is open. */
void kiln__roster_open(kiln__store *store);
void kiln__roster_close(kiln__store *store);

bool kiln__roster_has(const kiln__store *store, kiln__digest key);
void kiln__roster_add(const kiln__store *store, kiln__digest key);
void kiln__roster_remove(const kiln__store *store, kiln__digest key);
