/* A vigil: all that a snapshot's verdicts rest on, as a list that can be checked with a stat for
 * each path and nothing else. It is for each a path, and then its kind and its stamp or 0 as one
 * text. */
#pragma once

#include "inputs/snapshot.h"
#include "store/entry.h"

/* Of what the snapshot has seen, and of an entry's outputs, which have just been verified. False if
 * stamps cannot speak for all of it. */
bool kiln__make_vigil(kiln__snapshot *snapshot, const kiln__entry *entry, kiln__buffer *vigil);
bool kiln__vigil_stands(kiln__bytes vigil);
