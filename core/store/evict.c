#include "store/evict.h"

#include "base/clock.h"
#include "store/entry.h"
#include "store/roster.h"

#include <stdio.h>
#include <stdlib.h>

enum { MEMOS_MAX = 20000, REST_FACTOR = 20, REST_MAX_SECONDS = 600 };

static const kiln__bytes NO_KEY = {"", 0};
static const kiln__table ENTRY_TABLES[] = {KILN__ENTRIES, KILN__RETIRED};

static bool get_totals(kiln__index *index, kiln__totals *totals) {
  kiln__bytes value;
  if (!kiln__get(index, KILN__TOTALS, NO_KEY, &value) || value.size != sizeof *totals) return false;
  memcpy(totals, value.at, sizeof *totals);
  return true;
}

static void put_totals(kiln__index *index, const kiln__totals *totals) {
  kiln__put(index, KILN__TOTALS, NO_KEY, (kiln__bytes){(const char *)totals, sizeof *totals});
}

void kiln__add_to_totals(kiln__index *index, int entries, uint64_t bytes) {
  kiln__totals totals;
  if (!get_totals(index, &totals)) return;
  totals.bytes += (uint64_t)entries * bytes;
  totals.entries += (uint64_t)entries;
  put_totals(index, &totals);
}

bool kiln__read_totals(kiln__store *store, kiln__totals *totals) {
  if (!kiln__begin(store, KILN__READ)) return false;
  bool known = get_totals(&store->index, totals);
  return kiln__end(store) && known;
}

static bool exceeds(const kiln__totals *totals, kiln__bounds bounds) {
  return totals->bytes > bounds.bytes || totals->entries > bounds.entries;
}

static bool find_trash(kiln__store *store, kiln__path trash) {
  kiln__path scratch;
  return kiln__scratch(store, scratch) && kiln__join(trash, scratch, "trash")[0];
}

void kiln__discard(kiln__store *store, const char *folder) {
  kiln__path trash, place;
  kiln__hex name;
  if (!find_trash(store, trash) || !kiln__store_mkdir(store, trash) ||
      rename(folder, kiln__join(place, trash, kiln__to_hex(name, kiln__unique()))) != 0)
    kiln__remove_tree(folder);
}

void kiln__empty_trash(kiln__store *store) {
  kiln__path trash;
  if (find_trash(store, trash)) kiln__remove_tree(trash);
}

/* A folder in objects/, under its path. */
typedef struct {
  int64_t used;
  bool indexed;
  kiln__entry_id id;
  uint64_t bytes;
} object;

typedef struct {
  kiln__store *store;
  kiln__map objects, held, needed;
  kiln__totals totals;
  size_t memos;
  bool failed;
} pruning;

static bool add_object(void *context, const char *path, const char *name) {
  pruning *pass = context;
  struct stat info;
  (void)name;
  if (lstat(path, &info) != 0) return true;
  object *found = kiln__map_add(&pass->objects, kiln__text(path), sizeof *found);
  if (found) found->used = kiln__nanoseconds(info.st_mtim);
  return found;
}

/* Drops the records whose folders are gone. */
static bool count_entry(void *context, kiln__bytes key, kiln__bytes record) {
  pruning *pass = context;
  kiln__entry entry;
  kiln__path folder;
  (void)key;
  if (!kiln__entry_read(record, &entry)) return false;
  kiln__bytes path = kiln__text(kiln__entry_folder(pass->store, entry.id, folder));
  if (!kiln__map_find(&pass->objects, path)) pass->failed |= !add_object(pass, folder, "");
  object *found = kiln__map_find(&pass->objects, path);
  if (!found) return pass->failed;
  *found = (object){found->used, true, entry.id, entry.bytes};
  pass->totals.bytes += entry.bytes;
  pass->totals.entries++;
  return true;
}

static bool note_needed(void *context, kiln__bytes key, kiln__bytes record) {
  pruning *pass = context;
  kiln__entry entry;
  (void)key;
  if (!kiln__entry_read(record, &entry)) return false;
  pass->failed |= !kiln__map_add(&pass->needed, kiln__raw(&entry.id.key), 0);
  while (kiln__more(&entry.inputs))
    pass->failed |= !kiln__map_add(&pass->needed, kiln__take_bytes(&entry.inputs), 0);
  return true;
}

static bool is_needed(void *context, kiln__bytes key, kiln__bytes facts) {
  const pruning *pass = context;
  (void)facts;
  return pass->failed || kiln__map_find(&pass->needed, key);
}

/* Memos are cheap to make again, and their keys are hashes, so this keeps a random sample. */
static bool has_room_for_memo(void *context, kiln__bytes key, kiln__bytes value) {
  (void)key, (void)value;
  return ((pruning *)context)->memos++ < MEMOS_MAX;
}

static bool is_held(const pruning *pass, const char *folder) {
  kiln__digest key;
  const char *name = strrchr(folder, '/') + 1;
  return kiln__from_hex(name, &key) && kiln__map_find(&pass->held, kiln__raw(&key));
}

static int by_use(const void *a, const void *b) {
  int64_t first = (*(object *const *)a)->used, second = (*(object *const *)b)->used;
  return (first > second) - (first < second);
}

static void evict(pruning *pass, const object *victim) {
  kiln__discard(pass->store, kiln__map_key(victim).at);
  if (!victim->indexed) return;
  for (size_t i = 0; i < KILN__COUNT(ENTRY_TABLES); i++)
    kiln__drop(&pass->store->index, ENTRY_TABLES[i], kiln__raw_id(&victim->id));
  kiln__roster_remove(pass->store, victim->id.key);
  pass->totals.bytes -= victim->bytes;
  pass->totals.entries--;
}

static void evict_oldest(pruning *pass, kiln__bounds bounds) {
  object **objects = (object **)kiln__map_sorted(&pass->objects);
  if (!objects) return;
  qsort(objects, pass->objects.count, sizeof(object *), by_use);
  for (object **each = objects; *each; each++)
    if ((!(*each)->indexed || exceeds(&pass->totals, bounds)) &&
        !is_held(pass, kiln__map_key(*each).at))
      evict(pass, *each);
  free(objects);
}

/* Holds are read under the write lock, and taken before a lookup, so none is missed. */
static void prune_index(pruning *pass, kiln__bounds bounds) {
  kiln__index *index = &pass->store->index;
  for (size_t i = 0; i < KILN__COUNT(ENTRY_TABLES); i++)
    kiln__scan(index, ENTRY_TABLES[i], NO_KEY, count_entry, pass);
  if (!pass->failed && !index->error && kiln__held_keys(pass->store, &pass->held))
    evict_oldest(pass, bounds);
  kiln__scan(index, KILN__ENTRIES, NO_KEY, note_needed, pass);
  kiln__scan(index, KILN__FACTS, NO_KEY, is_needed, pass);
  kiln__scan(index, KILN__SUMMARIES, NO_KEY, is_needed, pass);
  kiln__scan(index, KILN__DIGESTS, NO_KEY, has_room_for_memo, pass);
  pass->memos = bounds.entries ? 0 : MEMOS_MAX;
  kiln__scan(index, KILN__VALUES, NO_KEY, has_room_for_memo, pass);
}

bool kiln__prune(kiln__store *store, kiln__bounds bounds) {
  pruning pass = {.store = store};
  kiln__path objects;
  int64_t start = kiln__clock(CLOCK_REALTIME);
  bool ok = kiln__each_in(kiln__join(objects, store->root, "objects"), add_object, &pass) &&
            kiln__begin(store, KILN__WRITE);
  if (ok) {
    prune_index(&pass, bounds);
    if (exceeds(&pass.totals, bounds))
      pass.totals.rest_until = start + REST_FACTOR * (kiln__clock(CLOCK_REALTIME) - start);
    put_totals(&store->index, &pass.totals);
    ok = kiln__end(store);
  }
  kiln__map_free(&pass.objects);
  kiln__map_free(&pass.held);
  kiln__map_free(&pass.needed);
  return ok;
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
  if (!exceeds(&totals, bounds) || is_resting(&totals)) return;
  kiln__prune(store, (kiln__bounds){bounds.bytes - bounds.bytes / 10,
                                    bounds.entries - bounds.entries / 10});
}
