/* Hashes outputs and compares them with the digests in their entry. */
#include "store/outputs.h"

bool kiln__output_matches(const char *path, kiln__digest digest) {
  kiln__digest found;
  return kiln__hash_tree(path, &found) && kiln__same(found, digest);
}

bool kiln__folder_matches(const char *folder, kiln__reader outputs) {
  for (kiln__path path; kiln__more(&outputs);) {
    kiln__reader output = kiln__take_list(&outputs);
    kiln__join(path, folder, kiln__take_text(&output));
    if (!kiln__output_matches(path, kiln__take_digest(&output))) return false;
  }
  return true;
}

bool kiln__outputs_match(const kiln__store *store, const kiln__entry *entry) {
  kiln__path folder;
  return kiln__folder_matches(kiln__entry_folder(store, entry->id, folder), entry->outputs);
}
