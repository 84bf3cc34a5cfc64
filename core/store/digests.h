/* Stamps, and the digests remembered under them, so that an unchanged file is not read again.
 *
 * A record of the memo is a list of stamps with their digests, the newest first. It has several, so
 * that those who share a cache and see different files at one path do not displace each other. */
#pragma once

#include "base/map.h"
#include "store/store.h"

/* A hash of what changes with a file. Never 0. */
uint64_t kiln__hash_stat(const struct stat *info);
/* How far behind the clock the file system may stamp a change to this file, in nanoseconds. */
int64_t kiln__timestamp_lag(const struct stat *info);
/* Whether the file changed so recently that a further change might keep its stat hash. */
bool kiln__is_racy(const struct stat *info);

/* A private cache that takes the digests which a read-only one cannot. It starts with only `folder`
 * set, and is opened when it is first needed. */
typedef struct {
  kiln__path folder;
  bool is_open, is_usable;
  kiln__store store;
} kiln__fallback;

/* The records that have been read, and what is to be added to them. Starts as {0}, or with a
 * fallback. */
typedef struct {
  kiln__fallback *fallback;
  kiln__map records, digests;
  bool has_news;
} kiln__digest_cache;

/* Which record, and how many stamps it keeps. */
typedef struct {
  kiln__digest name;
  size_t capacity;
} kiln__digest_cache_key;

bool kiln__digest_cache_get(kiln__digest_cache *digest_cache, kiln__store *store,
                            kiln__digest_cache_key key, uint64_t stat_hash, kiln__digest *digest);
/* Adds to a record, which is stored only by one of the next two. */
void kiln__digest_cache_put(kiln__digest_cache *digest_cache, kiln__digest_cache_key key,
                            uint64_t stat_hash, kiln__digest digest);
void kiln__digest_cache_save_record(kiln__digest_cache *digest_cache, kiln__store *store,
                                    kiln__digest_cache_key key);
void kiln__digest_cache_save(kiln__digest_cache *digest_cache, kiln__store *store);
/* Forgets all but the fallback. */
void kiln__digest_cache_clear(kiln__digest_cache *digest_cache);
void kiln__fallback_close(kiln__fallback *fallback);
