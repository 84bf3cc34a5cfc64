/* Fuzzes the checking of manifests, which may come from other machines. */
#include "fuzz.h"

#include "deps/manifest.h"

/* Checking a dependency looks at its path, and a made-up path must not lead to the machine's files.
 * Only the target's own working folder is allowed. */
static bool stays_here(kiln__bytes manifest) {
  for (kiln__reader in = kiln__read(manifest); kiln__more(&in); kiln__take_bytes(&in)) {
    const char *path = kiln__take_text(&in);
    if (!in.bad && (!path[0] || path[0] == '/' || strstr(path, ".."))) return false;
  }
  return true;
}

bool parse(kiln__bytes input) {
  static kiln__store nowhere = {.root = "/dev/null"};
  kiln__snapshot snapshot = {.store = &nowhere};
  kiln__buffer manifest = {0};
  bool improved = false;
  kiln__digest id = kiln__manifest_id(input);
  if (!stays_here(input)) return false;
  kiln__append(&manifest, input.at, input.size);
  bool is_valid = !kiln__check_manifest(&snapshot, ".", &manifest, &improved);
  /* A check may change only stat hashes, which the id leaves out. */
  require(kiln__same(id, kiln__manifest_id(kiln__view(&manifest))));
  kiln__snapshot_clear(&snapshot);
  kiln__buffer_free(&manifest);
  return is_valid;
}

void put_seed(kiln__buffer *out) {
  kiln__put_dependency(out, kiln__text("."), (kiln__dependency){.kind = KILN__FOLDER});
  kiln__put_dependency(out, kiln__text("./absent"), (kiln__dependency){.kind = KILN__ABSENT});
  kiln__put_dependency(out, kiln__text("cc"),
                       (kiln__dependency){KILN__PROGRAM, 1, kiln__hash(kiln__text("")), 0});
}
