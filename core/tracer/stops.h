/* What the tracer makes of the system call at which a thread has stopped. */
#pragma once

#include "tracer/tracee.h"

/* Notes a call that is about to be made, or that has returned. Returns false if the kernel would
 * not say which call it is. */
bool kiln__note_call(kiln__stop *at);
