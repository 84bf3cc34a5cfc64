#include "store/outputs.h"

#include "base/clock.h"
#include "store/memo.h"
#include "store/roster.h"

bool kiln__folder_matches(const char *folder, kiln__reader outputs) {
  for (kiln__path path; kiln__more(&outputs);) {
    kiln__reader output = kiln__take_list(&outputs);
    kiln__digest found;
    if (!kiln__hash_tree(kiln__join(path, folder, kiln__take_text(&output)), &found) ||
        !kiln__same(found, kiln__take_digest(&output)))
      return false;
  }
  return true;
}

bool kiln__outputs_match(const kiln__store *store, const kiln__entry *entry) {
  kiln__path folder;
  return kiln__folder_matches(kiln__entry_folder(store, entry->id, folder), entry->outputs);
}

typedef struct {
  int64_t time;
  uint64_t receipt;
} survey;

static void mix(survey *self, uint64_t value) {
  self->receipt = kiln__hash64((uint64_t[]){self->receipt, value}, 2 * sizeof value);
}

static bool add_stamps(void *context, const char *path, const char *name) {
  survey *self = context;
  struct stat info;
  (void)name;
  if (lstat(path, &info) != 0 || !kiln__was_settled(&info, self->time)) return false;
  mix(self, kiln__stamp(&info));
  return !S_ISDIR(info.st_mode) || kiln__each_in(path, add_stamps, self);
}

/* Changes whenever an output does, and at a restart: nothing is synced, so a power cut can leave a
 * file its stamp without its content. 0 unless all had settled by `time`. */
static uint64_t receipt_for(const kiln__store *store, const kiln__entry *entry, int64_t time) {
  kiln__path folder, path;
  survey self = {time, kiln__hash64(&entry->id, sizeof entry->id)};
  mix(&self, kiln__hash64(store->boot, sizeof store->boot));
  kiln__entry_folder(store, entry->id, folder);
  for (kiln__reader outputs = entry->outputs; kiln__more(&outputs);) {
    kiln__reader output = kiln__take_list(&outputs);
    if (!add_stamps(&self, kiln__join(path, folder, kiln__take_text(&output)), "")) return 0;
  }
  return self.receipt >> (64 - KILN__RECEIPT_BITS) | 1;
}

bool kiln__outputs_stand(const kiln__store *store, const kiln__entry *entry, uint64_t listed) {
  uint64_t receipt = receipt_for(store, entry, kiln__clock(CLOCK_REALTIME_COARSE));
  if (receipt && !listed) kiln__roster_has(store, entry->id.key, &listed);
  if (receipt && receipt == listed) return true;
  if (!kiln__outputs_match(store, entry)) return false;
  bool is_served = entry->basis != KILN__NO_BASIS;
  if (receipt && store->boot[0] && is_served) kiln__roster_add(store, entry->id.key, receipt);
  return true;
}

bool kiln__outputs_predate(const kiln__store *store, const kiln__entry *entry, int64_t time) {
  return receipt_for(store, entry, time);
}
