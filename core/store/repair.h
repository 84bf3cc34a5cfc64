/* Repairs a damaged index by copying what is still sound into a new one. LMDB trusts its pages and
 * may crash on a damaged one. So repair runs only in the helper program, never in a host. */
#pragma once

#include "store/store.h"

/* Replaces the index with a copy of the records that can be read and that pass their checksums. It
 * then deletes the folders whose records were lost. */
bool kiln__rebuild_index(kiln__store *store);
