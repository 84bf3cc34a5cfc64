/* An error is one block: the structure, and then the encoded texts that its fields point to. */
#include "embed/errors.h"

#include <stdlib.h>

/* This error needs no allocation, and is never freed. */
static kiln_error no_memory = {"system", "not enough memory", "", ""};

bool kiln__fail_for_memory(kiln_error **error) {
  if (error) *error = &no_memory;
  return false;
}

bool kiln__fail_with(kiln_error **error, kiln__bytes encoded) {
  kiln_error *made = error && encoded.size ? malloc(sizeof *made + encoded.size) : NULL;
  if (!made) return kiln__fail_for_memory(error);
  const char *copy = memcpy(made + 1, encoded.at, encoded.size);
  kiln__reader in = kiln__read((kiln__bytes){copy, encoded.size});
  made->kind = kiln__take_text(&in);
  made->message = kiln__take_text(&in);
  made->command = kiln__take_text(&in);
  made->log = kiln__take_text(&in);
  *error = made;
  return false;
}

void kiln__put_failure(kiln__buffer *out, const char *kind, const char *message) {
  const char *texts[] = {kind, message, "", ""};
  for (size_t i = 0; i < KILN__COUNT(texts); i++) kiln__put_text(out, texts[i]);
  if (out->failed) out->size = 0;
}

bool kiln__fail(kiln_error **error, const char *kind, const char *message) {
  kiln__buffer encoded = {0};
  kiln__put_failure(&encoded, kind, message);
  kiln__fail_with(error, kiln__view(&encoded));
  kiln__buffer_free(&encoded);
  return false;
}

void kiln_error_free(kiln_error *error) {
  if (error != &no_memory) free(error);
}
