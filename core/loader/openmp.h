/* Living with the OpenMP runtimes that kernels bring in. */
#pragma once

#include "loader/library.h"

/* If the library uses one: keeps it loaded, and keeps it from hanging in a forked child. */
void kiln__adopt_openmp(const kiln__library *library);
