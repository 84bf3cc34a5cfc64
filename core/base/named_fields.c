/* Writes and reads messages with named fields. A message has few fields, so search is linear. */
#include "base/named_fields.h"

size_t kiln__open_message(kiln__buffer *out) {
  return kiln__open_items(out, KILN__MAP);
}

kiln__buffer *kiln__put_field(kiln__buffer *out, const char *name) {
  kiln__put_text(out, name);
  return out;
}

kiln__fields kiln__read_fields(kiln__bytes message) {
  kiln__reader in = kiln__read(message);
  kiln__reader pairs = kiln__take_items(&in, KILN__MAP);
  return (kiln__fields){kiln__rest(pairs), pairs};
}

kiln__reader *kiln__field(kiln__fields *fields, const char *name) {
  kiln__reader *in = &fields->cursor;
  in->at = fields->pairs.at;
  while (kiln__more(in)) {
    if (kiln__equal(kiln__take_text(in), name)) break;
    kiln__skip(in);
  }
  return in;
}

bool kiln__has_field(kiln__fields *fields, const char *name) {
  return kiln__more(kiln__field(fields, name));
}

bool kiln__flag(kiln__fields *fields, const char *name) {
  kiln__reader *value = kiln__field(fields, name);
  return kiln__more(value) && kiln__take_boolean(value);
}
