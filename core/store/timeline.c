#include "store/timeline.h"

#include <endian.h>

typedef struct {
  uint64_t topic, age;
  kiln__digest key;
} listing;

/* The bits of positive doubles are in the order of their values. */
static uint64_t age_of(const kiln__entry *entry) {
  uint64_t bits;
  memcpy(&bits, &entry->created, sizeof bits);
  return htobe64(~bits);
}

static listing listing_of(const kiln__entry *entry, const char *backend, const char *name) {
  uint64_t parts[] = {kiln__hash64(backend, strlen(backend)), kiln__hash64(name, strlen(name))};
  return (listing){kiln__hash64(parts, sizeof parts), age_of(entry), entry->id.key};
}

static void add(kiln__index *index, listing key) {
  kiln__put(index, KILN__TIMELINE, (kiln__bytes){(const char *)&key, sizeof key}, kiln__text(""));
}

static void add_under(kiln__index *index, const kiln__entry *entry, const char *backend) {
  add(index, listing_of(entry, backend, ""));
  if (entry->name[0]) add(index, listing_of(entry, backend, entry->name));
}

void kiln__timeline_add(kiln__index *index, const kiln__entry *entry) {
  if (!kiln__more(&entry->inputs)) return; /* A text that Lua keeps has no plan to compare. */
  add_under(index, entry, "");
  if (entry->source != KILN__UNCACHED) add_under(index, entry, entry->backend);
}

typedef struct {
  listing listed;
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

/* In both tables, a record's key ends with the entry's. */
static bool put_key(void *keys, kiln__bytes key, kiln__bytes value) {
  const size_t size = sizeof(kiln__digest);
  (void)value;
  if (key.size >= size) kiln__put_bytes(keys, (kiln__bytes){key.at + key.size - size, size});
  return true;
}

void kiln__neighbours(kiln__store *store, const kiln__entry *like, size_t limit,
                      kiln__buffer *keys) {
  listing first = listing_of(like, like->backend, like->name);
  kiln__range recent = {{(const char *)&first, sizeof first}, sizeof first.topic, limit};
  if (!kiln__begin(store, KILN__READ)) return;
  limit -= kiln__scan_range(&store->index, KILN__TIMELINE, recent, put_key, keys);
  kiln__range any = {kiln__text(""), 0, limit};
  if (like->backend[0] && !like->name[0])
    kiln__scan_range(&store->index, KILN__SUMMARIES, any, put_key, keys);
  kiln__end(store);
}
