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
  kiln__buffer unsaved;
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

static kiln__bytes raw_stat_hash(const uint64_t *stat_hash) {
  return (kiln__bytes){(const char *)stat_hash, sizeof *stat_hash};
}

static void read_record(kiln__digest_cache *digest_cache, kiln__store *store, kiln__digest name) {
  kiln__buffer list = {0};
  kiln__store_get(store, KILN__DIGESTS, name, &list);
  pair each;
  for (size_t at = 0; at + sizeof each <= list.size; at += sizeof each) {
    memcpy(&each, list.at + at, sizeof each);
    kiln__digest *digest =
        kiln__map_add(&digest_cache->digests, raw_stat_hash(&each.stat_hash), sizeof *digest);
    if (digest) *digest = each.digest;
  }
  kiln__buffer_free(&list);
}

static record *record_at(kiln__digest_cache *digest_cache, kiln__digest_cache_key key) {
  record *found = kiln__map_add(&digest_cache->records, kiln__raw(&key.name), sizeof *found);
  if (found) found->capacity = key.capacity;
  return found;
}

bool kiln__digest_cache_get(kiln__digest_cache *digest_cache, kiln__store *store,
                            kiln__digest_cache_key key, uint64_t stat_hash, kiln__digest *digest) {
  record *wanted = record_at(digest_cache, key);
  if (wanted && !wanted->is_read) {
    wanted->is_read = true;
    read_record(digest_cache, store, key.name);
    kiln__store *other = destination(digest_cache, store);
    if (other && other != store) read_record(digest_cache, other, key.name);
  }
  const kiln__digest *known = kiln__map_find(&digest_cache->digests, raw_stat_hash(&stat_hash));
  if (known) *digest = *known;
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

void kiln__digest_cache_clear(kiln__digest_cache *digest_cache) {
  void **records = digest_cache->records.count ? kiln__map_sorted(&digest_cache->records) : NULL;
  for (void **each = records; each && *each; each++) kiln__buffer_free(&((record *)*each)->unsaved);
  free(records);
  kiln__map_free(&digest_cache->records);
  kiln__map_free(&digest_cache->digests);
  digest_cache->has_unsaved = false;
}
