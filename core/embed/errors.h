/* Making the errors that the host gets. Each function returns false, and may be given NULL. */
#pragma once

#include "base/wire.h"
#include "kiln.h"

/* From its four texts in the wire encoding. */
bool kiln__fail_with(kiln_error **error, kiln__bytes texts);
bool kiln__fail(kiln_error **error, const char *kind, const char *message);
bool kiln__fail_for_memory(kiln_error **error);
void kiln__put_failure(kiln__buffer *out, const char *kind, const char *message);
