/* Writes and scans the timeline's keys. */
#include "store/timeline.h"

#include <endian.h>

typedef struct {
  uint64_t group, age;
  kiln__digest key;
} timeline_key;

/* The bit patterns of positive doubles sort as their values do, so the inverted bits sort newest
 * first. */
static uint64_t age_of(const kiln__entry *entry) {
  uint64_t bits;
  memcpy(&bits, &entry->created, sizeof bits);
  return htobe64(~bits);
}

static timeline_key timeline_key_of(const kiln__entry *entry, const char *backend,
                                    const char *name) {
  uint64_t parts[] = {kiln__hash64(backend, strlen(backend)), kiln__hash64(name, strlen(name))};
  return (timeline_key){kiln__hash64(parts, sizeof parts), age_of(entry), entry->id.key};
}

typedef void timeline_edit(kiln__index *index, timeline_key key);

static void add(kiln__index *index, timeline_key key) {
  kiln__put(index, KILN__TIMELINE, (kiln__bytes){(const char *)&key, sizeof key}, kiln__text(""));
}

static void drop(kiln__index *index, timeline_key key) {
  kiln__drop(index, KILN__TIMELINE, (kiln__bytes){(const char *)&key, sizeof key});
}

static void edit_under(kiln__index *index, const kiln__entry *entry, const char *backend,
                       timeline_edit *edit) {
  edit(index, timeline_key_of(entry, backend, ""));
  if (entry->name[0]) edit(index, timeline_key_of(entry, backend, entry->name));
}

static void edit_all(kiln__index *index, const kiln__entry *entry, timeline_edit *edit) {
  if (!kiln__more(&entry->inputs)) return; /* A blob has no plan to compare. */
  edit_under(index, entry, "", edit);
  if (entry->source != KILN__UNCACHED) edit_under(index, entry, entry->backend, edit);
}

void kiln__timeline_add(kiln__index *index, const kiln__entry *entry) {
  edit_all(index, entry, add);
}

void kiln__timeline_remove(kiln__index *index, const kiln__entry *entry) {
  edit_all(index, entry, drop);
}

typedef struct {
  timeline_key listed;
  bool is_found;
} search;

static bool compare_ages(void *context, kiln__bytes key, kiln__bytes record) {
  search *self = context;
  kiln__entry entry;
  (void)key;
  self->is_found |= kiln__entry_read(record, &entry) && age_of(&entry) == self->listed.age;
  return true;
}

bool kiln__timeline_is_valid(void *index, kiln__bytes key, kiln__bytes value) {
  search self = {.is_found = false};
  (void)value;
  if (key.size != sizeof self.listed) return false;
  memcpy(&self.listed, key.at, key.size);
  kiln__scan(index, KILN__ENTRIES, kiln__raw(&self.listed.key), compare_ages, &self);
  kiln__scan(index, KILN__TOMBSTONES, kiln__raw(&self.listed.key), compare_ages, &self);
  return self.is_found;
}

/* In both the timeline and the summaries, a record's key ends with the cache key. */
static bool put_key(void *keys, kiln__bytes key, kiln__bytes value) {
  const size_t size = sizeof(kiln__digest);
  (void)value;
  if (key.size >= size) kiln__put_bytes(keys, (kiln__bytes){key.at + key.size - size, size});
  return true;
}

void kiln__neighbours(kiln__store *store, const kiln__entry *like, size_t limit,
                      kiln__buffer *keys) {
  timeline_key first = timeline_key_of(like, like->backend, like->name);
  kiln__range recent = {
      .first = {(const char *)&first, sizeof first}, .common = sizeof first.group, .limit = limit};
  if (!kiln__begin(store, KILN__READ)) return;
  limit -= kiln__scan_range(&store->index, KILN__TIMELINE, recent, put_key, keys);
  kiln__range any = {.first = kiln__text(""), .limit = limit};
  if (like->backend[0] && !like->name[0])
    kiln__scan_range(&store->index, KILN__SUMMARIES, any, put_key, keys);
  kiln__end(store);
}
