/* Interprets the system call at which a thread has stopped. It finds the call in the table of
 * syscalls.h, and passes it to the code for paths, sockets or faults. An unknown call makes the
 * result uncacheable. */
#pragma once

#include "tracer/tracee.h"

/* Handles a call that is about to be made, or that has just returned. `is_filtered` says whether
 * the filter stopped it. Returns false if the kernel does not say which call it is. */
bool kiln__note_call(kiln__stop *at, bool is_filtered);
