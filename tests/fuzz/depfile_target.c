/* Fuzzes the depfile parser. */
#include "fuzz.h"

#include "deps/depfile.h"

bool parse(kiln__bytes input) {
  kiln__buffer names = {0};
  size_t total = 0;
  kiln__parse_depfile(input, &names);
  for (kiln__reader in = kiln__read(kiln__view(&names)); kiln__more(&in);) {
    total += kiln__take_bytes(&in).size;
    require(!in.bad && total <= input.size);
  }
  kiln__buffer_free(&names);
  return total > 0;
}

void put_seed(kiln__buffer *out) {
  kiln__bytes text = kiln__text("a.o: a\\ b.c \\\r\n c\\#d.h $$e f\\\\ \\\n g\nc.h:\n");
  kiln__append(out, text.at, text.size);
}
