/* Values in the wire encoding. A number or text is itself, and anything else is a list that begins
 * with its kiln_type:
 *
 *   boolean  0 or 1           integer, pointer  8 bytes        tensor  8 bytes, whether read-only
 *   list     items            table             keys, values   job     its id
 *   unsigned 8 bytes          float             a number, whether it has only 4 bytes
 *
 * A type of -1 stands for a mistake, and a text that describes it follows. */
#pragma once

#include "base/wire.h"
#include "kiln.h"

void kiln__put_address(kiln__buffer *out, const void *address);
void *kiln__take_address(kiln__reader *in);

/* NULL is a nil. */
void kiln__put_value(kiln__buffer *out, const kiln_value *value);
/* NULL is a mistake. */
void kiln__put_name(kiln__buffer *out, const char *text);
/* As one list. */
void kiln__put_values(kiln__buffer *out, const kiln_value *values, size_t count);
/* The first value in `encoded`, in one block for the caller to free; NULL if memory runs out. */
kiln_value *kiln__read_value(kiln__bytes encoded);
