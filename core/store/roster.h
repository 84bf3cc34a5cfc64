/* The roster says two things of a key, for one read and no lock.
 *
 * One is whether it is likely to have an entry. That only decides when the index is asked, so a
 * wrong answer costs time and nothing else. The other is a receipt for the outputs of it that were
 * last found intact (outputs.c). One that is lost or damaged costs reading them again.
 *
 * The file is a sparse table of 64-bit slots. Some bits of a key choose its slot, which holds 16
 * others and the receipt. Where two keys meet, the later wins. */
#pragma once

#include "store/store.h"

/* Receipts have this many bits. One that is 0 vouches for nothing. */
enum { KILN__RECEIPT_BITS = 48 };

/* Opens store->roster, in place of any that is open. */
void kiln__roster_open(kiln__store *store);
void kiln__roster_close(kiln__store *store);

/* Whether a key is listed. If so, it gives the receipt too, unless that is NULL. */
bool kiln__roster_has(const kiln__store *store, kiln__digest key, uint64_t *receipt);
void kiln__roster_add(const kiln__store *store, kiln__digest key, uint64_t receipt);
void kiln__roster_remove(const kiln__store *store, kiln__digest key);
