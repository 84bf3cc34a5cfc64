/* Evicts when the store fills its disk before it reaches its own limits, so that a full disk costs
 * old entries and not the current build. */
#pragma once

#include "store/store.h"

/* Call this after a write has failed with `error`. If the store's disk is full, it evicts, more at
 * each call. Returns whether the write is worth trying again. `round` counts the calls, and starts
 * as 0. errno is left as `error`. */
bool kiln__make_room(kiln__store *store, int error, unsigned *round);
/* Call this after a step has failed for an unknown cause. It evicts only if the disk is nearly full
 * and the store takes most of the room there. Returns whether it evicted anything. */
bool kiln__make_room_in_case(kiln__store *store);
