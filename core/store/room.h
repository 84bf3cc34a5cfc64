/* Making room on a disk that the store has filled before reaching its bounds. */
#pragma once

#include "store/store.h"

/* Call this when a write has failed with `error`. If the store's disk is full it evicts, more at
 * each call, and returns whether to try again. `round` starts as 0. It leaves errno as `error`. */
bool kiln__make_room(kiln__store *store, int error, unsigned *round);
/* Call this when a step has failed for a cause that was not seen. It evicts only if the store has
 * taken most of the room on a disk that is nearly full, and returns whether it did. */
bool kiln__make_room_in_case(kiln__store *store);
