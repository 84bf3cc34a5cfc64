/* Writes and reads messages with named fields. A message has few fields, so search is linear. */
#include "base/named_fields.h"

kiln__buffer *kiln__put_name(kiln__buffer *out, const char *name) {
  kiln__put_text(out, name);
  return out;
}

void kiln__put_flag(kiln__buffer *out, const char *name, bool value) {
  if (value) kiln__put_number(kiln__put_name(out, name), 1);
}

static void skip_value(kiln__reader *in) {
  switch (kiln__peek(in)) {
  case KILN__NUMBER:
    kiln__take_number(in);
    break;
  case KILN__LIST:
    kiln__take_list(in);
    break;
  default:
    kiln__take_bytes(in);
  }
}

kiln__reader *kiln__field(kiln__fields *fields, const char *name) {
  kiln__reader *in = &fields->cursor;
  in->at = fields->message.at;
  while (kiln__more(in)) {
    if (kiln__equal(kiln__take_text(in), name)) break;
    skip_value(in);
  }
  return in;
}

bool kiln__has_field(kiln__fields *fields, const char *name) {
  return kiln__more(kiln__field(fields, name));
}
