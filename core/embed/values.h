/* Converts the host's kiln_values to and from the wire encoding, in which they pass to Lua.
 *
 * Nil, booleans, integers, numbers, texts, lists and tables are wire's own types. The other values
 * are extensions, which lua/kiln/front/embed/values.lua reads and writes:
 *
 *   "unsigned", 8 bytes              "float" or "double", a number
 *   "pointer", an address            "tensor", an address, whether it is read-only
 *   "job", its id                    "mistake", a message
 *
 * A mistake takes the place of a value that cannot be encoded. Lua raises it as a usage error, so
 * the functions that build a request need no `error` of their own. */
#pragma once

#include "base/wire.h"
#include "kiln.h"

/* An address travels as a text of its bytes. */
void kiln__put_address(kiln__buffer *out, const void *address);
void *kiln__take_address(kiln__reader *in);

/* Appends a value. NULL stands for nil. */
void kiln__put_value(kiln__buffer *out, const kiln_value *value);
/* Appends a text that is required, so NULL is a mistake. */
void kiln__put_required_text(kiln__buffer *out, const char *text);
/* Appends a list of the values and then their count, which Lua needs if the last ones are nil. */
void kiln__put_arguments(kiln__buffer *out, const kiln_value *values, size_t count);

/* Decodes the first value in `encoded`, or nil if it is empty, into one block, which the caller
 * frees. Returns NULL if memory runs out. */
kiln_value *kiln__read_value(kiln__bytes encoded);
/* Like kiln__read_value, for a text that is not encoded. The copy is aligned as by malloc. */
kiln_value *kiln__copy_text(kiln__bytes text);
