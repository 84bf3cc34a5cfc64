/* Notices when a command that runs in place uses a descriptor that it inherited, such as its
 * standard input (deps/in_place.h).
 *
 * The filter stops a read or a write only if its descriptor has the number of an inherited one. A
 * copy of that descriptor would escape it, so once there is a copy, every call stops. */
#pragma once

#include "tracer/tracee.h"

/* Examines the thread's current call. Returns whether the call is one that uses a descriptor. */
bool kiln__note_descriptor_call(const kiln__stop *at);
