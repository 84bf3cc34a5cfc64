/* Stamps, and the digests remembered under them, so that an unchanged file is not read again.
 *
 * A record of the memo is a list of stamps with their digests, the newest first. It has several, so
 * that those who share a cache and see different files at one path do not displace each other. */
#pragma once

#include "base/map.h"
#include "store/store.h"

/* A hash of what changes with a file. Never 0. */
uint64_t kiln__stamp(const struct stat *info);
/* How far behind the clock the file system may stamp a change to this file, in nanoseconds. */
int64_t kiln__stamp_lag(const struct stat *info);
/* Whether the file is old enough that a further change would give it a new stamp. */
bool kiln__is_settled(const struct stat *info);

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
} kiln__memo;

/* Which record, and how many stamps it keeps. */
typedef struct {
  kiln__digest name;
  size_t capacity;
} kiln__memo_key;

bool kiln__recall(kiln__memo *memo, kiln__store *store, kiln__memo_key key, uint64_t stamp,
                  kiln__digest *digest);
/* Adds to a record, which is stored only by one of the next two. */
void kiln__remember(kiln__memo *memo, kiln__memo_key key, uint64_t stamp, kiln__digest digest);
void kiln__save_record(kiln__memo *memo, kiln__store *store, kiln__memo_key key);
void kiln__save_memo(kiln__memo *memo, kiln__store *store);
/* Forgets all but the fallback. */
void kiln__memo_clear(kiln__memo *memo);
void kiln__fallback_close(kiln__fallback *fallback);
