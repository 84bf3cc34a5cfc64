/* The digest cache saves kiln from reading an unchanged file again. It maps a stat hash, which is a
 * hash of the fields of stat that change with a file, to the digest of the file's content. Its
 * records are in the index's table KILN__DIGESTS:
 *
 *   key   = 16 bytes, chosen by the caller (deps/snapshot.c)
 *   value = pair...                    the newest first
 *   pair  = stat hash (8 bytes, in the machine's order), digest (16 bytes)
 *
 * A record keeps several pairs, so that users who share a cache and see different files at one path
 * do not displace each other. */
#pragma once

#include "base/map.h"
#include "store/store.h"

/* Hashes a file's device, inode, mode, size, mtime and ctime. The result is odd, and so never 0. */
uint64_t kiln__hash_stat(const struct stat *info);
/* Returns how far this file's timestamps may lag behind the clock, in nanoseconds. A file system
 * that keeps only whole seconds may round down by up to two. */
int64_t kiln__timestamp_lag(const struct stat *info);
/* Whether the file changed so recently that a further change might leave its stat hash the same.
 * git calls such a file racy. */
bool kiln__is_racy(const struct stat *info);

/* A private store that takes new digests when the main store is read-only. It starts with only
 * `folder` set, and is opened when first needed. */
typedef struct {
  kiln__path folder;
  bool is_open, is_usable;
  kiln__store store;
} kiln__fallback;

/* The records that have been read, and the pairs that wait to be added to them. The structure
 * starts as {0}, or with `fallback` set. */
typedef struct {
  kiln__fallback *fallback;
  kiln__map records; /* by key: the record's stored pairs, once read, and its unsaved ones */
  bool has_unsaved;
} kiln__digest_cache;

/* Names a record, and says how many pairs it keeps. */
typedef struct {
  kiln__digest name;
  size_t capacity;
} kiln__digest_cache_key;

/* Looks for the digest of a stat hash, reading the record `key` first if need be. */
bool kiln__digest_cache_get(kiln__digest_cache *digest_cache, kiln__store *store,
                            kiln__digest_cache_key key, uint64_t stat_hash, kiln__digest *digest);
/* Adds a pair to a record in memory. */
void kiln__digest_cache_put(kiln__digest_cache *digest_cache, kiln__digest_cache_key key,
                            uint64_t stat_hash, kiln__digest digest);
/* Writes one record's new pairs to the index. */
void kiln__digest_cache_save_record(kiln__digest_cache *digest_cache, kiln__store *store,
                                    kiln__digest_cache_key key);
/* Writes every record's new pairs to the index. */
void kiln__digest_cache_save(kiln__digest_cache *digest_cache, kiln__store *store);
/* Forgets every record, saved or not. The fallback stays. */
void kiln__digest_cache_clear(kiln__digest_cache *digest_cache);
void kiln__fallback_close(kiln__fallback *fallback);
