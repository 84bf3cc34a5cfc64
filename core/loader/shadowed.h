/* The dynamic loader looks in the host and its libraries first, so a kernel's call into a library
 * of its own may end up in something else of that name. This finds where that has happened. */
#pragma once

#include "loader/library.h"

/* Describes a symbol that `library` should get from a library that is not the system's, and gets
 * from elsewhere. */
bool kiln__find_shadowed(const kiln__library *library, kiln__path description);
/* Describes a "unique" symbol of its own that `library` gets from another, although it was linked
 * to bind to itself. */
bool kiln__find_shared_static(const kiln__library *library, kiln__path description);
