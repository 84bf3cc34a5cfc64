/* Fuzzes the wire reader. Whatever it accepts must be written back byte for byte. */
#include "fuzz.h"

bool parse(kiln__bytes input) {
  kiln__buffer copy = {0};
  bool valid = copy_items(kiln__read(input), &copy);
  require(!valid || copy.size == input.size);
  if (valid) require_prefix(&copy, input);
  kiln__buffer_free(&copy);
  return valid;
}

void put_seed(kiln__buffer *out) {
  kiln__put_text(out, "submit");
  size_t list = kiln__open_list(out);
  kiln__put_number(out, 1);
  kiln__put_list(out, kiln__read(kiln__text("")));
  kiln__close_list(out, list);
}
