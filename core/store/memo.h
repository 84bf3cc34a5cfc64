/* Stamps, and the digests remembered under them, so that an unchanged file is not read again. */
#pragma once

#include "store/store.h"

/* Changes whenever the file does. Never 0. */
uint64_t kiln__stamp(const struct stat *info);
/* How far behind the clock the file system may stamp a change to this file, in nanoseconds. */
int64_t kiln__stamp_lag(const struct stat *info);
/* Whether the file is old enough that a further change would give it a new stamp. */
bool kiln__is_settled(const struct stat *info);
bool kiln__was_settled(const struct stat *info, int64_t time);
/* The digest of the regular file that `info` has just described. */
bool kiln__memo_digest(kiln__store *store, const char *path, const struct stat *info,
                       kiln__digest *digest);
