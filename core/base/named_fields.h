/* Messages whose fields have names, so that a writer and a reader need not agree on an order.
 *
 * A message is one map of base/wire.h, whose keys are texts. A flag is a boolean field that counts
 * as false when it is left out. A message inside another is a text, so that it can be passed on
 * without being parsed. Only processes exchange these messages: keys and stored records are
 * positional. kiln.base.named_fields is the Lua side. */
#pragma once

#include "base/wire.h"

/* Begins a message. Returns the `start` with which kiln__close_list ends it. */
size_t kiln__open_message(kiln__buffer *out);
/* Puts a field's name, and returns `out` for the caller to put the value. */
kiln__buffer *kiln__put_field(kiln__buffer *out, const char *name);

/* A message that is being read. A parser takes every field and then checks `cursor.bad` once. */
typedef struct {
  kiln__bytes pairs; /* the names and values */
  kiln__reader cursor;
} kiln__fields;

kiln__fields kiln__read_fields(kiln__bytes message);
/* Moves the cursor to a field's value, and returns the cursor for the caller to take the value. If
 * the message lacks the field, taking the value marks the cursor as bad. */
kiln__reader *kiln__field(kiln__fields *fields, const char *name);
bool kiln__has_field(kiln__fields *fields, const char *name);
bool kiln__flag(kiln__fields *fields, const char *name);
