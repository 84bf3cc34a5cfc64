/* Repairing the index. LMDB trusts its pages, so this runs only in the helper program. */
#pragma once

#include "store/store.h"

/* Replaces the index with a copy of the records that can still be read and pass their checksums,
 * then drops the folders that this leaves unaccounted for. */
bool kiln__rebuild_index(kiln__store *store);
