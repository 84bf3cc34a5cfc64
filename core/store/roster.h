/* The roster answers two questions for one read and no lock. It is two sparse tables, in which some
 * bits of a question choose a slot. Where two meet, the later wins.
 *
 * The first says whether a key is likely to have an entry: its slots hold 16 other bits of the key.
 * That only decides when the index is asked, so a wrong answer costs time and nothing else.
 *
 * The second has receipts, whole: each says that some outputs were read and found intact
 * (outputs.c). One that is lost or damaged costs reading them again. */
#pragma once

#include "store/store.h"

/* Opens store->roster, in place of any that is open. */
void kiln__roster_open(kiln__store *store);
void kiln__roster_close(kiln__store *store);

bool kiln__roster_has(const kiln__store *store, kiln__digest key);
void kiln__roster_add(const kiln__store *store, kiln__digest key);
void kiln__roster_remove(const kiln__store *store, kiln__digest key);

/* A receipt is never 0. */
bool kiln__has_receipt(const kiln__store *store, uint64_t receipt);
void kiln__add_receipt(const kiln__store *store, uint64_t receipt);
