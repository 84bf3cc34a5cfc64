/* Moves an entry's folder into place, and then writes all its records in one transaction. */
#include "store/publish.h"

#include "store/evict.h"
#include "store/garbage.h"
#include "store/outputs.h"
#include "store/room.h"
#include "store/timeline.h"

#include <errno.h>
#include <stdio.h>

enum { BLOCK = 4096, ENTRIES_PER_KEY = 16 };

typedef struct {
  mode_t mode;
  uint64_t bytes;
} protection;

/* Makes files read-only, and adds up their sizes in whole blocks. Folders stay writable, so that
 * eviction can empty them. */
static bool protect_one(void *context, const char *path, const char *name) {
  protection *self = context;
  struct stat info;
  (void)name;
  if (lstat(path, &info) != 0) return true;
  self->bytes += ((uint64_t)info.st_size + BLOCK - 1) / BLOCK * BLOCK;
  if (S_ISREG(info.st_mode)) chmod(path, self->mode & (info.st_mode & 0111 ? 0555 : 0444));
  if (S_ISDIR(info.st_mode) && chmod(path, self->mode) == 0) kiln__each_in(path, protect_one, self);
  return true;
}

uint64_t kiln__make_read_only(const kiln__store *store, const char *folder) {
  protection self = {store->mode, 0};
  protect_one(&self, folder, "");
  return self.bytes;
}

/* Stops serving an entry. Its folder stays until it is evicted, because a process may be using
 * it. */
static void make_tombstone(kiln__index *index, kiln__entry_id id) {
  kiln__bytes record;
  kiln__buffer copy = {0};
  if (!kiln__get(index, KILN__ENTRIES, kiln__raw_id(&id), &record)) return;
  kiln__append(&copy, record.at, record.size);
  kiln__drop(index, KILN__ENTRIES, kiln__raw_id(&id));
  if (!copy.failed) kiln__put(index, KILN__TOMBSTONES, kiln__raw_id(&id), kiln__view(&copy));
  kiln__buffer_free(&copy);
}

void kiln__delete_entry(kiln__store *store, kiln__entry_id id) {
  kiln__path folder;
  if (!kiln__begin(store, KILN__WRITE)) return;
  if (!kiln__forget(&store->index, KILN__ENTRIES, id))
    kiln__forget(&store->index, KILN__TOMBSTONES, id);
  kiln__end(store);
  kiln__presence_remove(&store->presence, id.key);
  kiln__remove_tree(kiln__entry_folder(store, id, folder));
}

void kiln__invalidate(kiln__store *store, kiln__entry_id id) {
  store->repairs++;
  if (!kiln__begin(store, KILN__WRITE)) return;
  kiln__forget(&store->index, KILN__ENTRIES, id);
  kiln__end(store);
}

typedef struct {
  const kiln__store *store;
  size_t count;
  kiln__entry_id oldest;
  int64_t oldest_use;
} variants;

static bool count_variant(void *context, kiln__bytes key, kiln__bytes record) {
  variants *seen = context;
  kiln__entry entry;
  (void)key;
  if (!kiln__entry_read(record, &entry)) return false;
  int64_t used = kiln__entry_used(seen->store, entry.id);
  seen->count++;
  if (seen->count == 1 || used < seen->oldest_use) {
    seen->oldest = entry.id;
    seen->oldest_use = used;
  }
  return true;
}

/* A lookup tries each of a key's entries, so their number is limited. The least recently used one
 * makes way. */
static void limit_variants(kiln__store *store, kiln__digest key) {
  variants seen = {.store = store};
  kiln__scan(&store->index, KILN__ENTRIES, kiln__raw(&key), count_variant, &seen);
  size_t limit = store->entries_per_key ? store->entries_per_key : ENTRIES_PER_KEY;
  if (seen.count >= limit) make_tombstone(&store->index, seen.oldest);
}

/* Stores an entry's own manifest. Returns how many bytes that adds to the index, which is 0 if
 * another entry has the same manifest. */
static size_t add_manifest(kiln__index *index, const kiln__entry *entry, kiln__bytes manifest) {
  kiln__reader inputs = entry->inputs;
  kiln__digest id = kiln__take_digest(&inputs);
  kiln__bytes stored;
  kiln__note_needs(index, entry);
  if (inputs.bad || !manifest.at) return 0;
  bool is_new = !kiln__get(index, KILN__MANIFESTS, kiln__raw(&id), &stored);
  /* Manifests with one id can differ in their stat hashes, of which the newest are the best. */
  if (is_new || stored.size != manifest.size || memcmp(stored.at, manifest.at, manifest.size) != 0)
    kiln__put(index, KILN__MANIFESTS, kiln__raw(&id), manifest);
  return is_new ? manifest.size : 0;
}

static bool add_to_index(kiln__store *store, kiln__entry entry, kiln__bytes manifest) {
  kiln__index *index = &store->index;
  kiln__buffer record = {0};
  kiln__table table = entry.source == KILN__UNCACHED ? KILN__TOMBSTONES : KILN__ENTRIES;
  if (!kiln__begin(store, KILN__WRITE)) return false;
  kiln__forget(index, KILN__ENTRIES, entry.id);
  kiln__forget(index, KILN__TOMBSTONES, entry.id);
  if (table == KILN__ENTRIES) {
    limit_variants(store, entry.id.key);
    kiln__presence_add(&store->presence, entry.id.key);
    kiln__timeline_add(index, &entry);
  }
  /* An uncacheable result needs its manifest too, because it may be put in a bundle. */
  entry.bytes += add_manifest(index, &entry, manifest);
  kiln__add_to_totals(index, 1, entry.bytes);
  kiln__entry_write(&record, &entry);
  if (!record.failed) kiln__put(index, table, kiln__raw_id(&entry.id), kiln__view(&record));
  kiln__buffer_free(&record);
  return kiln__end(store);
}

void kiln__note_uncached(kiln__store *store, const kiln__entry *entry) {
  kiln__index *index = &store->index;
  kiln__buffer copy = {0};
  kiln__bytes record;
  kiln__entry earlier;
  if (!kiln__begin(store, KILN__WRITE)) return;
  if (kiln__get(index, KILN__TOMBSTONES, kiln__raw_id(&entry->id), &record))
    kiln__append(&copy, record.at, record.size);
  if (kiln__entry_read(kiln__view(&copy), &earlier)) kiln__timeline_remove(index, &earlier);
  kiln__timeline_add(index, entry);
  if (kiln__end(store)) add_to_index(store, *entry, (kiln__bytes){0});
  kiln__buffer_free(&copy);
}

/* An eviction would delete the entry's own folder, which has no record yet. The requester has
 * pinned the key, but its pin may not have fitted on the disk, so the key is pinned here too. */
bool kiln__index_entry(kiln__store *store, const kiln__entry *entry, kiln__bytes manifest) {
  for (unsigned round = 0; !add_to_index(store, *entry, manifest);) {
    size_t pin = kiln__pin(store, entry->id.key);
    bool has_room = kiln__make_room(store, store->index.error, &round);
    kiln__unpin(store, pin);
    if (!has_room) return false;
  }
  return true;
}

/* Renames the folder to the entry's place. If another process has published the same entry, its
 * folder is used unless it is damaged. Nobody evicts the folder before it is indexed, because the
 * requester has pinned its key. */
static bool move_into_place(kiln__store *store, const kiln__entry *entry, const char *folder) {
  kiln__path place, objects;
  if (rename(folder, kiln__entry_folder(store, entry->id, place)) == 0) return true;
  if (errno == ENOENT) /* The folder objects/ may have been deleted. */
    return kiln__store_mkdir(store, kiln__join(objects, store->root, "objects")) &&
           rename(folder, place) == 0;
  if (errno != EEXIST && errno != ENOTEMPTY && errno != ENOTDIR) return false;
  if (kiln__outputs_match(store, entry)) return true;
  kiln__discard(store, place);
  return rename(folder, place) == 0 || kiln__outputs_match(store, entry);
}

bool kiln__publish(kiln__store *store, kiln__entry *entry, const char *folder,
                   kiln__bytes manifest) {
  if (!move_into_place(store, entry, folder)) {
    entry->id.variant = kiln__unique();
    if (!move_into_place(store, entry, folder)) return false;
  }
  kiln__entry_touch(store, entry->id);
  bool is_indexed = kiln__index_entry(store, entry, manifest);
  if (is_indexed || entry->source == KILN__UNCACHED) return true;
  entry->source = KILN__UNCACHED;
  if (entry->status == KILN__BUILT) entry->reason = "the cache's index could not be written";
  return true;
}
