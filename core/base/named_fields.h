/* Messages whose fields have names, so that a writer and a reader need not agree on an order.
 *
 *   message = (name value)...
 *   name    = text
 *   value   = text | number | list      (items of base/wire.h)
 *
 * A flag is a field that is present when true, with the value 1, and absent when false. A message
 * inside another is a text. Two messages that are concatenated form one message. Only processes
 * exchange these messages: keys and stored records are positional. kiln.base.named_fields is the
 * Lua side. */
#pragma once

#include "base/wire.h"

/* Puts a field's name, and returns `out` for the caller to put the value. */
kiln__buffer *kiln__put_name(kiln__buffer *out, const char *name);
void kiln__put_flag(kiln__buffer *out, const char *name, bool value);

/* A message that is being read. A parser takes every field and then checks `cursor.bad` once. */
typedef struct {
  kiln__bytes message;
  kiln__reader cursor;
} kiln__fields;

static inline kiln__fields kiln__read_fields(kiln__bytes message) {
  return (kiln__fields){message, kiln__read(message)};
}

/* Moves the cursor to a field's value, and returns the cursor for the caller to take the value. If
 * the message lacks the field, taking the value marks the cursor as bad. */
kiln__reader *kiln__field(kiln__fields *fields, const char *name);
/* Reads a flag, or tells whether an optional field is present. */
bool kiln__has_field(kiln__fields *fields, const char *name);
