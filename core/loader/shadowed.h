/* Detects symbol interposition that would break a kernel. The dynamic loader searches the host and
 * its libraries first, so a kernel's call into its own library may reach an unrelated function of
 * the same name. */
#pragma once

#include "loader/library.h"

/* Whether `library` should get some symbol from a non-system library, but was bound to another
 * definition. If so, `description` says which symbol. */
bool kiln__find_shadowed(const kiln__library *library, kiln__path description);
/* Whether one of the library's own STB_GNU_UNIQUE symbols is shared with another library, or is
 * sure to be, although it was linked with -Bsymbolic. If so, `description` says which symbol. */
bool kiln__find_shared_static(const kiln__library *library, kiln__path description);
