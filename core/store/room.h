/* Making room on a disk that the store has filled before reaching its bounds. */
#pragma once

#include "store/store.h"

/* Call this when a write has failed with `error`. If the store's disk is full it evicts, more at
 * each call, and returns whether to try again. `round` starts as 0. It leaves errno as `error`. */
bool kiln__make_room(kiln__store *store, int error, unsigned *round);
