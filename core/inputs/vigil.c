#include "inputs/vigil.h"

#include "store/memo.h"

#include <stdlib.h>

typedef struct {
  uint64_t kind, stamp;
} sign;

static bool look_at_outputs(kiln__snapshot *snapshot, const kiln__entry *entry) {
  kiln__path folder, path;
  kiln__entry_folder(snapshot->store, entry->id, folder);
  for (kiln__reader outputs = entry->outputs; kiln__more(&outputs);) {
    kiln__reader output = kiln__take_list(&outputs);
    kiln__join(path, folder, kiln__take_text(&output));
    kiln__look *look = kiln__look_at(snapshot, kiln__text(path));
    if (!look || look->kind != KILN__FILE) return false;
    look->is_vouching = true;
  }
  return true;
}

bool kiln__make_vigil(kiln__snapshot *snapshot, const kiln__entry *entry, kiln__buffer *vigil) {
  if (snapshot->watched || snapshot->is_partial || !look_at_outputs(snapshot, entry)) return false;
  kiln__look **looks = (kiln__look **)kiln__map_sorted(&snapshot->looks);
  bool ok = looks;
  for (kiln__look **each = looks; ok && *each; each++) {
    sign seen = {(*each)->kind, (*each)->is_vouching ? (*each)->stamp : 0};
    ok = (*each)->settled || !(*each)->is_vouching;
    kiln__put_bytes(vigil, kiln__map_key(*each));
    kiln__put_bytes(vigil, (kiln__bytes){(const char *)&seen, sizeof seen});
  }
  free(looks);
  return ok;
}

bool kiln__vigil_stands(kiln__bytes vigil) {
  for (kiln__reader in = kiln__read(vigil); kiln__more(&in);) {
    struct stat info;
    sign seen;
    kiln__kind kind = kiln__kind_of(kiln__take_text(&in), &info);
    kiln__take_fixed(&in, &seen, sizeof seen);
    if (kind != seen.kind || (seen.stamp && seen.stamp != kiln__stamp(&info))) return false;
  }
  return true;
}
