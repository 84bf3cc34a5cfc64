/* Eviction has three stages. A survey lists every record and folder, recounts the totals and sorts
 * the entries by last use. The oldest entries are then removed in batches, first their records and
 * then their folders. Finally garbage.c deletes the records that they alone needed. */
#include "store/evict.h"

#include "base/clock.h"
#include "store/garbage.h"
#include "store/layout.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

enum {
  BATCH = 128,      /* the entries that one transaction removes */
  BLOBS_SHARE = 10, /* Blobs may take one part in this many of the limit on bytes. */
  /* If pins keep the store over its limits, nobody prunes for this many times as long as it took.
   */
  REST_FACTOR = 20,
  REST_MAX_SECONDS = 600, /* A longer rest is ignored, in case the clock was set back. */
};

/* A process that evicts renews this lease at each batch. Until it expires, others do not start to
 * evict. */
static const int64_t LEASE_NANOSECONDS = INT64_C(10000000000);

static const kiln__table ENTRY_TABLES[] = {KILN__ENTRIES, KILN__TOMBSTONES};

static bool exceeds(const kiln__totals *totals, kiln__bounds bounds) {
  return totals->bytes > bounds.bytes || totals->entries > bounds.entries;
}

void kiln__discard(kiln__store *store, const char *folder) {
  kiln__path scratch, aside;
  kiln__hex name;
  bool is_moved =
      kiln__scratch(store, scratch) &&
      rename(folder, kiln__join(aside, scratch, kiln__to_hex(name, kiln__unique()))) == 0;
  kiln__remove_tree(is_moved ? aside : folder);
}

/* An entry as the survey found it. It has a record, a folder in objects/, or both. */
typedef struct {
  kiln__entry_id id;
  int64_t used; /* the time of its last use, or 0 if it has no folder */
  bool indexed; /* It has a record. */
} object;

typedef struct {
  kiln__pass pass;
  kiln__bounds bounds;
  kiln__map objects, pinned;
  kiln__totals totals;
  uint64_t blob_bytes;
} pruning;

static object *add_object(pruning *self, kiln__entry_id id) {
  object *added = kiln__map_add(&self->objects, kiln__raw_id(&id), sizeof *added);
  self->pass.failed |= !added;
  if (added) added->id = id;
  return added;
}

static bool add_folder(void *self, const char *path, const char *name) {
  kiln__entry_id id;
  (void)path;
  return !kiln__is_object_name(name, &id) || add_object(self, id);
}

static bool count_entry(void *context, kiln__bytes key, kiln__bytes record) {
  pruning *self = context;
  kiln__entry entry;
  (void)key;
  if (!kiln__entry_read(record, &entry)) return false;
  object *found = add_object(self, entry.id);
  if (found) found->indexed = true;
  self->totals.bytes += entry.bytes;
  self->totals.entries++;
  return true;
}

/* Blobs have no time of last use. Their keys are hashes, so keeping the first ones keeps a random
 * sample. */
static bool count_blob(void *context, kiln__bytes key, kiln__bytes value) {
  pruning *self = context;
  uint64_t bytes = kiln__blob_bytes(value);
  (void)key;
  if (self->blob_bytes + bytes > self->bounds.bytes / BLOBS_SHARE) return false;
  self->blob_bytes += bytes;
  self->totals.bytes += bytes;
  return true;
}

/* Corrects the running total, which went from `before` to `after` while the survey counted. The
 * count saw only some of what other processes did meanwhile. So the truth lies between the count
 * alone and the count plus all their changes, and `after` is clamped to that range. */
static uint64_t reconcile(uint64_t counted, uint64_t before, uint64_t after) {
  uint64_t with_all = counted + after > before ? counted + after - before : 0;
  uint64_t lowest = counted < with_all ? counted : with_all;
  uint64_t highest = counted < with_all ? with_all : counted;
  if (after < lowest) return lowest;
  return after > highest ? highest : after;
}

/* Stores the totals, and asks other processes not to evict for the next `rest` nanoseconds. */
static void write_totals(pruning *self, int64_t rest) {
  self->totals.rest_until = rest ? kiln__clock(CLOCK_REALTIME) + rest : 0;
  kiln__put_totals(&self->pass.store->index, &self->totals);
}

static void count_entries(pruning *self) {
  kiln__index *index = &self->pass.store->index;
  kiln__totals before = {0};
  if (!kiln__pass_resume(&self->pass)) return;
  kiln__get_totals(index, &before);
  before.rest_until = kiln__clock(CLOCK_REALTIME) + LEASE_NANOSECONDS;
  kiln__put_totals(index, &before);
  for (size_t i = 0; i < KILN__COUNT(ENTRY_TABLES); i++)
    kiln__pass_scan(&self->pass, ENTRY_TABLES[i], count_entry, self);
  kiln__pass_scan(&self->pass, KILN__BLOBS, count_blob, self);
  if (!kiln__pass_resume(&self->pass)) return;
  kiln__totals after = before;
  kiln__get_totals(index, &after);
  self->totals.bytes = reconcile(self->totals.bytes, before.bytes, after.bytes);
  self->totals.entries = reconcile(self->totals.entries, before.entries, after.entries);
  write_totals(self, LEASE_NANOSECONDS);
  kiln__pass_pause(&self->pass);
}

/* A record without a folder, or a folder without a record, is evicted whatever the bounds are. */
static bool is_whole(const object *each) {
  return each->indexed && each->used;
}

static int by_eviction_order(const void *a, const void *b) {
  const object *first = *(object *const *)a, *second = *(object *const *)b;
  if (is_whole(first) != is_whole(second)) return is_whole(first) ? 1 : -1;
  return (first->used > second->used) - (first->used < second->used);
}

/* Returns the objects in the order of their eviction, followed by NULL. The caller frees the
 * array. */
static object **survey(pruning *self) {
  kiln__store *store = self->pass.store;
  kiln__path folder;
  count_entries(self);
  if (self->pass.failed) return NULL;
  bool is_listed = kiln__each_in(kiln__join(folder, store->root, "objects"), add_folder, self);
  if (!is_listed && errno != ENOENT) return NULL;
  object **objects = (object **)kiln__map_sorted(&self->objects);
  if (!objects) return NULL;
  for (object **each = objects; *each; each++) (*each)->used = kiln__entry_used(store, (*each)->id);
  qsort(objects, self->objects.count, sizeof(object *), by_eviction_order);
  return objects;
}

static void read_pins(pruning *self) {
  kiln__map_free(&self->pinned);
  self->pass.failed |= !kiln__pinned_keys(&self->pass.store->liveness, &self->pinned);
}

/* If the pins could not all be read, every key counts as pinned. */
static bool is_pinned(const pruning *self, const object *each) {
  return self->pass.failed || kiln__map_find(&self->pinned, kiln__raw(&each->id.key));
}

typedef struct {
  const object *at[BATCH];
  size_t count;
} batch;

static bool has_record(kiln__index *index, kiln__entry_id id) {
  kiln__bytes record;
  return kiln__get(index, KILN__ENTRIES, kiln__raw_id(&id), &record) ||
         kiln__get(index, KILN__TOMBSTONES, kiln__raw_id(&id), &record);
}

/* Deletes the records of the victims that must go, and leaves only those victims in the batch. No
 * pin can be missed: pins are read here under the write lock, and a process pins a key before it
 * looks the key up. */
static void drop_records(pruning *self, batch *victims) {
  kiln__index *index = &self->pass.store->index;
  size_t count = victims->count;
  victims->count = 0;
  if (!kiln__pass_resume(&self->pass)) return;
  read_pins(self);
  kiln__get_totals(index, &self->totals);
  write_totals(self, LEASE_NANOSECONDS);
  for (size_t i = 0; i < count; i++) {
    const object *each = victims->at[i];
    if (is_whole(each) && !exceeds(&self->totals, self->bounds)) break;
    if (is_pinned(self, each)) continue;
    if (!each->indexed && has_record(index, each->id)) continue; /* It has just been published. */
    if (!kiln__forget(index, KILN__ENTRIES, each->id))
      kiln__forget(index, KILN__TOMBSTONES, each->id);
    kiln__get_totals(index, &self->totals);
    victims->at[victims->count++] = each;
  }
}

/* The index is unlocked now, so a key may be pinned and built again at any moment. So each folder
 * is first moved aside, and is put back if its key has been pinned by then. */
static void delete_folders(pruning *self, const batch *victims) {
  kiln__store *store = self->pass.store;
  kiln__path scratch, folder, aside;
  bool has_scratch = kiln__scratch(store, scratch);
  read_pins(self);
  for (size_t i = 0; i < victims->count; i++) {
    if (is_pinned(self, victims->at[i])) continue;
    kiln__entry_folder(store, victims->at[i]->id, folder);
    if (!has_scratch || rename(folder, kiln__join(aside, scratch, basename(folder))) != 0)
      kiln__remove_tree(folder);
    if (victims->at[i]->indexed) kiln__presence_remove(&store->presence, victims->at[i]->id.key);
  }
  read_pins(self);
  for (size_t i = 0; has_scratch && i < victims->count; i++) {
    kiln__entry_folder(store, victims->at[i]->id, folder);
    kiln__join(aside, scratch, basename(folder));
    if (!is_pinned(self, victims->at[i]) || rename(aside, folder) != 0) kiln__remove_tree(aside);
  }
}

/* On a full disk, deleting the records fails until the folders have made room, so it is tried
 * again. */
static void evict_batch(pruning *self, batch *victims) {
  drop_records(self, victims);
  bool is_written = kiln__pass_pause(&self->pass);
  if (victims->count) delete_folders(self, victims);
  if (is_written) return;
  drop_records(self, victims);
  kiln__pass_pause(&self->pass);
}

/* An entry that has been used since the survey is skipped, as it is no longer among the oldest. */
static void evict_oldest(pruning *self, object **next) {
  while (*next && !self->pass.failed &&
         (!is_whole(*next) || exceeds(&self->totals, self->bounds))) {
    batch victims = {.count = 0};
    for (; *next && victims.count < BATCH; next++)
      if (kiln__entry_used(self->pass.store, (*next)->id) == (*next)->used)
        victims.at[victims.count++] = *next;
    evict_batch(self, &victims);
  }
}

bool kiln__prune(kiln__store *store, kiln__bounds bounds) {
  pruning self = {.pass.store = store, .bounds = bounds};
  int64_t start = kiln__clock(CLOCK_REALTIME);
  object **objects = survey(&self);
  bool is_surveyed = objects;
  if (is_surveyed) evict_oldest(&self, objects);
  free(objects);
  kiln__map_free(&self.objects);
  kiln__map_free(&self.pinned);
  bool is_still_over = exceeds(&self.totals, bounds);
  if (kiln__pass_resume(&self.pass)) {
    kiln__get_totals(&store->index, &self.totals);
    write_totals(&self, is_still_over ? REST_FACTOR * (kiln__clock(CLOCK_REALTIME) - start) : 0);
  }
  kiln__collect_garbage(&self.pass);
  kiln__pass_pause(&self.pass);
  return is_surveyed && !self.pass.failed && !self.pass.unwritten;
}

static bool is_resting(const kiln__totals *totals) {
  int64_t left = totals->rest_until - kiln__clock(CLOCK_REALTIME);
  return left > 0 && left / 1000000000 < REST_MAX_SECONDS;
}

void kiln__keep_within(kiln__store *store, kiln__bounds bounds) {
  kiln__totals totals;
  if (!kiln__read_totals(store, &totals)) {
    if (!kiln__prune(store, KILN__UNBOUNDED) || !kiln__read_totals(store, &totals)) return;
  }
  kiln__bounds target = {bounds.bytes - bounds.bytes / 10, bounds.entries - bounds.entries / 10};
  /* The second round removes what other processes added while they left the eviction to this
   * one. */
  for (int round = 0; round < 2 && exceeds(&totals, bounds) && !is_resting(&totals); round++)
    if (!kiln__prune(store, target) || !kiln__read_totals(store, &totals)) return;
}
