/* What the libFuzzer targets share. Each defines `parse`, and `put_seed` for one valid input. */
#pragma once

#include "base/wire.h"

#include <stdlib.h>

/* Returns whether the input was valid. */
bool parse(kiln__bytes input);
void put_seed(kiln__buffer *out);

static inline void require(bool holds) {
  if (!holds) abort();
}

/* Reads each byte, and the NUL after them, for the sanitizer to judge. */
static inline void require_text(kiln__bytes text) {
  require(strlen(text.at) <= text.size && text.at[text.size] == '\0');
}

/* Whatever was parsed must be written back as it came. Frees `written`. */
static inline void require_prefix(kiln__buffer *written, kiln__bytes input) {
  require(written->size <= input.size &&
          memcmp(kiln__view(written).at, input.at, written->size) == 0);
  kiln__buffer_free(written);
}

/* Copies items, lists and all; false if any is malformed. */
bool copy_items(kiln__reader in, kiln__buffer *out);
