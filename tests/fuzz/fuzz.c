/* Linked into each target. With FUZZ_SEED set, the target first writes its seed to that file. */
#include "fuzz.h"

#include "base/files.h"

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

bool copy_items(kiln__reader in, kiln__buffer *out) {
  while (kiln__more(&in)) {
    kiln__type type = kiln__peek(&in);
    if (type == KILN__LIST || type == KILN__MAP || type == KILN__EXTENSION) {
      size_t start = kiln__open_items(out, type);
      if (!copy_items(kiln__take_items(&in, type), out)) return false;
      kiln__close_list(out, start);
    } else if (type == KILN__NIL) {
      kiln__skip(&in);
      kiln__put_nil(out);
    } else if (type == KILN__BOOLEAN) {
      kiln__put_boolean(out, kiln__take_boolean(&in));
    } else if (type == KILN__INTEGER) {
      kiln__put_integer(out, kiln__take_integer(&in));
    } else if (type == KILN__NUMBER) {
      kiln__put_number(out, kiln__take_number(&in));
    } else {
      kiln__bytes text = kiln__take_bytes(&in);
      require_text(text);
      require(in.bad == (type == KILN__NOTHING));
      kiln__put_bytes(out, text);
    }
  }
  return !in.bad;
}

int LLVMFuzzerInitialize(int *argc, char ***argv) {
  const char *path = getenv("FUZZ_SEED");
  kiln__buffer seed = {0};
  (void)argc, (void)argv;
  put_seed(&seed);
  require(parse(kiln__view(&seed)) && (!path || kiln__write_file(path, kiln__view(&seed))));
  kiln__buffer_free(&seed);
  return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  parse((kiln__bytes){(const char *)data, size});
  return 0;
}
