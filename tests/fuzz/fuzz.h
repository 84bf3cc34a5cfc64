/* The harness of the libFuzzer targets, each of which feeds arbitrary bytes to one parser. A target
 * defines `parse` and `put_seed`. tests/system/fuzz_spec.lua builds and runs them all. */
#pragma once

#include "base/wire.h"

#include <stdlib.h>

/* Parses an input, aborts if an invariant fails, and returns whether the input was valid. */
bool parse(kiln__bytes input);
/* Appends one valid input, from which the fuzzer starts. */
void put_seed(kiln__buffer *out);

static inline void require(bool condition) {
  if (!condition) abort();
}

/* Reads each byte of a text and the NUL after it, so that the sanitizer checks their bounds. */
static inline void require_text(kiln__bytes text) {
  require(strlen(text.at) <= text.size && text.at[text.size] == '\0');
}

/* Requires that what was parsed is written back as it came. Frees `written`. */
static inline void require_prefix(kiln__buffer *written, kiln__bytes input) {
  require(written->size <= input.size &&
          memcmp(kiln__view(written).at, input.at, written->size) == 0);
  kiln__buffer_free(written);
}

/* Copies items, lists and all; false if any is malformed. */
bool copy_items(kiln__reader in, kiln__buffer *out);
