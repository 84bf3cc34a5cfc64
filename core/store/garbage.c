/* Marks the manifests that entries refer to, and then sweeps each table. */
#include "store/garbage.h"

#include "base/clock.h"
#include "store/timeline.h"

enum { DIGEST_RECORDS_MAX = 20000 };

typedef struct {
  kiln__pass *pass;
  int64_t start;
  kiln__map manifests; /* the ids of the manifests that entries refer to */
  size_t digest_records;
} collection;

void kiln__note_needs(kiln__index *index, const kiln__entry *entry) {
  int64_t now = kiln__clock(CLOCK_REALTIME);
  for (kiln__reader inputs = entry->inputs; kiln__more(&inputs);) {
    kiln__digest id = kiln__take_digest(&inputs);
    kiln__put(index, KILN__NEEDS, kiln__raw(&id), (kiln__bytes){(const char *)&now, sizeof now});
  }
}

/* Marks the manifests that an entry uses. Like every visitor of a scan, it returns false to have
 * the record deleted, which it does for one that is malformed. */
static bool mark_manifests(void *context, kiln__bytes key, kiln__bytes record) {
  collection *self = context;
  kiln__entry entry;
  (void)key;
  if (!kiln__entry_read(record, &entry)) return false;
  while (kiln__more(&entry.inputs))
    self->pass->failed |= !kiln__map_add(&self->manifests, kiln__take_bytes(&entry.inputs), 0);
  return true;
}

static bool is_manifest_needed(void *context, kiln__bytes id, kiln__bytes value) {
  const collection *self = context;
  int64_t needed_at = 0;
  if (kiln__map_find(&self->manifests, id)) return true;
  if (kiln__get(&self->pass->store->index, KILN__NEEDS, id, &value) &&
      value.size == sizeof needed_at)
    memcpy(&needed_at, value.at, value.size);
  return needed_at >= self->start;
}

static bool keep(void *context, kiln__bytes key, kiln__bytes record) {
  (void)context, (void)key, (void)record;
  return true;
}

static bool has_entries(void *index, kiln__bytes key, kiln__bytes summary) {
  (void)summary;
  return kiln__scan_range(index, KILN__ENTRIES, (kiln__range){key, key.size, 1}, keep, NULL);
}

/* Caps the digest cache (digests.h), whose content can be computed again from the files. Its keys
 * are hashes, so keeping the first records keeps a random sample. */
static bool has_room_for_digests(void *context, kiln__bytes key, kiln__bytes value) {
  (void)key, (void)value;
  return ((collection *)context)->digest_records++ < DIGEST_RECORDS_MAX;
}

void kiln__collect_garbage(kiln__pass *pass) {
  collection self = {.pass = pass, .start = kiln__clock(CLOCK_REALTIME)};
  kiln__pass_scan(pass, KILN__ENTRIES, mark_manifests, &self);
  /* A tombstone is an entry that is no longer served, but has not been evicted yet. */
  kiln__pass_scan(pass, KILN__TOMBSTONES, mark_manifests, &self);
  kiln__pass_scan(pass, KILN__MANIFESTS, is_manifest_needed, &self);
  kiln__pass_scan(pass, KILN__NEEDS, is_manifest_needed, &self);
  kiln__pass_scan(pass, KILN__SUMMARIES, has_entries, &pass->store->index);
  kiln__pass_scan(pass, KILN__TIMELINE, kiln__timeline_is_valid, &pass->store->index);
  kiln__pass_scan(pass, KILN__DIGESTS, has_room_for_digests, &self);
  kiln__map_free(&self.manifests);
}
