/* Makes the OpenMP runtime that a kernel loads safe for the host. Such a runtime keeps a pool of
 * threads, which would crash if the runtime were unloaded, and which a forked child would wait for
 * in vain. */
#pragma once

#include "loader/library.h"

/* If the library uses an OpenMP runtime, keeps that runtime loaded and keeps it from hanging in a
 * forked child. Returns true the first time that it meets a runtime that takes locks of its own
 * before a fork. That runtime's fork handlers are then installed. */
bool kiln__adopt_openmp(const kiln__library *library);
