/* Living with the OpenMP runtimes that kernels bring in. */
#pragma once

#include "loader/library.h"

/* If the library uses one: keeps it loaded, and keeps it from hanging in a forked child. True, once
 * for each runtime, if that takes locks of its own before a fork; its handlers are then in place.
 */
bool kiln__adopt_openmp(const kiln__library *library);
