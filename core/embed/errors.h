/* Makes the kiln_errors that a host is given.
 *
 * An "encoded error" is four texts in the wire encoding: the kind, the message, the command and the
 * log. The kiln__fail functions set *error unless `error` is NULL, and they return false, so that a
 * caller can return their result. */
#pragma once

#include "base/wire.h"
#include "kiln.h"

bool kiln__fail(kiln_error **error, const char *kind, const char *message);
/* An empty `encoded` means that memory ran out while the error was being encoded. */
bool kiln__fail_with(kiln_error **error, kiln__bytes encoded);
bool kiln__fail_for_memory(kiln_error **error);

/* Writes an encoded error with no command or log. `out` is left empty if memory runs out. */
void kiln__put_failure(kiln__buffer *out, const char *kind, const char *message);
