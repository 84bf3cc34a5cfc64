#include "store/memo.h"

#include "base/clock.h"

enum { WORTH_REMEMBERING = 64 << 10 }; /* Below this, reading the file costs no more. */

/* Covers the kernel's tick, and a write that has stamped the file but is still copying. */
static const int64_t SETTLING_NANOSECONDS = 50000000;

typedef struct {
  uint64_t stamp;
  kiln__digest digest;
} memory;

uint64_t kiln__stamp(const struct stat *info) {
  uint64_t fields[] = {info->st_dev,
                       info->st_ino,
                       info->st_mode,
                       (uint64_t)info->st_size,
                       (uint64_t)kiln__nanoseconds(info->st_mtim),
                       (uint64_t)kiln__nanoseconds(info->st_ctim)};
  return kiln__hash64(fields, sizeof fields) | 1;
}

int64_t kiln__stamp_lag(const struct stat *info) {
  return info->st_ctim.tv_nsec == 0 ? 2000000000 : 0;
}

bool kiln__was_settled(const struct stat *info, int64_t time) {
  return time - kiln__nanoseconds(info->st_ctim) > SETTLING_NANOSECONDS + kiln__stamp_lag(info);
}

bool kiln__is_settled(const struct stat *info) {
  return kiln__was_settled(info, kiln__clock(CLOCK_REALTIME_COARSE));
}

static bool recall(kiln__store *store, kiln__digest name, memory *found) {
  kiln__buffer value = {0};
  bool known = kiln__fetch(store, KILN__DIGESTS, name, &value) && value.size == sizeof *found;
  if (known) memcpy(found, value.at, sizeof *found);
  kiln__buffer_free(&value);
  return known;
}

bool kiln__memo_digest(kiln__store *store, const char *path, const struct stat *info,
                       kiln__digest *digest) {
  if (info->st_size < WORTH_REMEMBERING || !kiln__is_settled(info))
    return kiln__hash_file(path, digest);
  kiln__digest name = kiln__hash(kiln__text(path));
  uint64_t stamp = kiln__stamp(info);
  memory known;
  if (!recall(store, name, &known) || known.stamp != stamp) {
    struct stat after;
    if (!kiln__hash_file(path, &known.digest)) return false;
    known.stamp = stamp;
    if (lstat(path, &after) == 0 && kiln__stamp(&after) == stamp)
      kiln__deposit(store, KILN__DIGESTS, name, (kiln__bytes){(const char *)&known, sizeof known});
  }
  *digest = known.digest;
  return true;
}
