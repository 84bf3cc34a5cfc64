/* Reads each record of the digest cache at most once, and batches the additions to it. */
#include "store/digests.h"

#include "base/clock.h"

#include <stdlib.h>

/* This covers the kernel's clock tick, and a write that has set the file's times but is still
 * copying data. */
static const int64_t RACY_NANOSECONDS = 50000000;

typedef struct {
  uint64_t stat_hash;
  kiln__digest digest;
} pair;

typedef struct {
  bool is_read;
  size_t capacity;
  kiln__buffer stored, unsaved; /* lists of pairs */
  /* This is a hash table of the stored pairs, with linear probing. Every job reads a record that
   * has thousands, and a kiln__map would allocate memory for each. */
  const pair **slots;
  size_t slot_count; /* a power of two */
} record;

uint64_t kiln__hash_stat(const struct stat *info) {
  uint64_t fields[] = {info->st_dev,
                       info->st_ino,
                       info->st_mode,
                       (uint64_t)info->st_size,
                       (uint64_t)kiln__nanoseconds(info->st_mtim),
                       (uint64_t)kiln__nanoseconds(info->st_ctim)};
  return kiln__hash64(fields, sizeof fields) | 1;
}

int64_t kiln__timestamp_lag(const struct stat *info) {
  return info->st_ctim.tv_nsec == 0 ? 2000000000 : 0;
}

bool kiln__is_racy(const struct stat *info) {
  int64_t age = kiln__clock(CLOCK_REALTIME_COARSE) - kiln__nanoseconds(info->st_ctim);
  return age <= RACY_NANOSECONDS + kiln__timestamp_lag(info);
}

/* The fallback lies in a temporary folder, which anyone could have made first. So a store that a
 * group can write is rejected. */
static kiln__store *open_fallback(kiln__fallback *fallback, const char *helper) {
  kiln__store *store = &fallback->store;
  if (!fallback->is_open) {
    fallback->is_open = true;
    fallback->is_usable = kiln__store_open(store, fallback->folder, helper) && store->writable &&
                          !(store->mode & S_IWGRP);
    if (fallback->is_usable) kiln__store_recover(store);
  }
  return fallback->is_usable ? store : NULL;
}

void kiln__fallback_close(kiln__fallback *fallback) {
  if (fallback->is_open) kiln__store_close(&fallback->store);
  fallback->is_open = false;
}

/* Returns the store that takes new digests, or NULL. */
static kiln__store *destination(const kiln__digest_cache *digest_cache, kiln__store *store) {
  if (store->writable) return store;
  return digest_cache->fallback ? open_fallback(digest_cache->fallback, store->helper) : NULL;
}

/* Returns the slot that has a stat hash's pair, or the empty slot where that belongs. */
static const pair **slot_of(const record *self, uint64_t stat_hash) {
  for (size_t i = stat_hash >> 1;; i++) {
    const pair **slot = &self->slots[i & (self->slot_count - 1)];
    if (!*slot || (*slot)->stat_hash == stat_hash) return slot;
  }
}

static void read_pairs(record *self, kiln__store *store, kiln__digest name) {
  if (store) kiln__store_get(store, KILN__DIGESTS, name, &self->stored);
  self->stored.size -= self->stored.size % sizeof(pair);
}

/* `other` is the store that takes new digests. */
static void read_record(record *self, kiln__store *store, kiln__store *other, kiln__digest name) {
  self->is_read = true;
  read_pairs(self, store, name);
  if (other != store) read_pairs(self, other, name);
  const pair *pairs = (const pair *)self->stored.at;
  size_t count = self->stored.size / sizeof *pairs;
  for (self->slot_count = 1; self->slot_count < 2 * count;) self->slot_count *= 2;
  self->slots = calloc(self->slot_count, sizeof(pair *));
  for (size_t i = 0; self->slots && i < count; i++) *slot_of(self, pairs[i].stat_hash) = &pairs[i];
}

static record *record_at(kiln__digest_cache *digest_cache, kiln__digest_cache_key key) {
  record *found = kiln__map_add(&digest_cache->records, kiln__raw(&key.name), sizeof *found);
  if (found) found->capacity = key.capacity;
  return found;
}

bool kiln__digest_cache_get(kiln__digest_cache *digest_cache, kiln__store *store,
                            kiln__digest_cache_key key, uint64_t stat_hash, kiln__digest *digest) {
  record *wanted = record_at(digest_cache, key);
  if (wanted && !wanted->is_read)
    read_record(wanted, store, destination(digest_cache, store), key.name);
  const pair *known = wanted && wanted->slots ? *slot_of(wanted, stat_hash) : NULL;
  if (known) *digest = known->digest;
  return known;
}

void kiln__digest_cache_put(kiln__digest_cache *digest_cache, kiln__digest_cache_key key,
                            uint64_t stat_hash, kiln__digest digest) {
  record *changed = record_at(digest_cache, key);
  if (changed) kiln__append(&changed->unsaved, &(pair){stat_hash, digest}, sizeof(pair));
  digest_cache->has_unsaved = true;
}

/* Puts a record's new pairs before its stored ones. Reading and writing share one transaction, so
 * that pairs which another process has added meanwhile are not lost. */
static void save(const kiln__digest_cache *digest_cache, kiln__store *store, record *changed) {
  kiln__buffer *list = &changed->unsaved;
  kiln__bytes name = kiln__map_key(changed);
  kiln__bytes older;
  store = list->size ? destination(digest_cache, store) : NULL;
  if (store && kiln__begin(store, KILN__WRITE)) {
    size_t max_size = changed->capacity * sizeof(pair);
    if (kiln__get(&store->index, KILN__DIGESTS, name, &older))
      kiln__append(list, older.at, older.size);
    if (list->size > max_size) list->size = max_size;
    if (!list->failed) kiln__put(&store->index, KILN__DIGESTS, name, kiln__view(list));
    kiln__end(store);
  }
  kiln__buffer_free(list);
}

void kiln__digest_cache_save_record(kiln__digest_cache *digest_cache, kiln__store *store,
                                    kiln__digest_cache_key key) {
  record *changed = record_at(digest_cache, key);
  if (changed) save(digest_cache, store, changed);
}

void kiln__digest_cache_save(kiln__digest_cache *digest_cache, kiln__store *store) {
  void **records = digest_cache->has_unsaved ? kiln__map_sorted(&digest_cache->records) : NULL;
  for (void **each = records; each && *each; each++) save(digest_cache, store, *each);
  free(records);
  digest_cache->has_unsaved = false;
}

static void free_record(record *self) {
  kiln__buffer_free(&self->stored);
  kiln__buffer_free(&self->unsaved);
  free(self->slots);
}

void kiln__digest_cache_clear(kiln__digest_cache *digest_cache) {
  void **records = digest_cache->records.count ? kiln__map_sorted(&digest_cache->records) : NULL;
  for (void **each = records; each && *each; each++) free_record(*each);
  free(records);
  kiln__map_free(&digest_cache->records);
  digest_cache->has_unsaved = false;
}
