/* Locks, measures and deletes the folders of tool caches. */
#include "store/tool_cache.h"

#include "base/clock.h"
#include "base/locks.h"
#include "store/evict.h"
#include "store/publish.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <unistd.h>

/* Measuring a large folder is slow, so it is not repeated for this many times as long as it took.
 */
enum { REST_FACTOR = 20 };
enum { STAT_BLOCK = 512 }; /* the unit of st_blocks */

/* Tries to take a lock, or to change the type of the one that is held. */
static bool lock(const kiln__tool_cache *cache, short type) {
  off_t byte = (off_t)(kiln__hash64(&cache->id, sizeof cache->id) >> 2);
  struct flock range = {.l_type = type, .l_start = byte, .l_len = 1};
  return kiln__set_lock(cache->locks, range);
}

/* The latest measurement of a folder. It is all zeros if there has been none. */
typedef struct {
  uint64_t bytes;
  double time, seconds;
} measurement;

static measurement last_measurement(kiln__store *store, const kiln__tool_cache *cache) {
  measurement last = {0};
  kiln__bytes record;
  kiln__entry entry;
  if (!kiln__begin(store, KILN__READ)) return last;
  if (kiln__get(&store->index, KILN__TOMBSTONES, kiln__raw_id(&cache->id), &record) &&
      kiln__entry_read(record, &entry))
    last = (measurement){entry.bytes, entry.created, entry.seconds};
  kiln__end(store);
  return last;
}

/* Deletes the folder unless another job is using it, and returns whether it did. */
static bool delete_if_idle(kiln__store *store, const kiln__tool_cache *cache) {
  kiln__path folder;
  if (!lock(cache, F_WRLCK)) return false;
  kiln__discard(store, kiln__entry_folder(store, cache->id, folder));
  kiln__delete_entry(store, cache->id);
  return true;
}

/* Fails with EAGAIN or EACCES if the folder is busy. A shared folder that is too large takes no new
 * jobs, or else jobs that overlap could keep it from ever being deleted. */
static bool take(kiln__store *store, const kiln__tool_cache *cache) {
  short type = cache->is_shared ? F_RDLCK : F_WRLCK;
  if (!lock(cache, type)) return false;
  if (last_measurement(store, cache).bytes <= cache->max_bytes) return true;
  if (delete_if_idle(store, cache)) return lock(cache, type);
  lock(cache, F_UNLCK);
  errno = EAGAIN;
  return false;
}

/* Each user has folders of their own, because tools make files that no other user can write. */
static bool take_first_free(kiln__store *store, kiln__tool_cache *cache) {
  struct {
    kiln__digest identity;
    uint32_t user, number;
  } parts = {cache->identity, geteuid(), 0};
  for (;; parts.number++) {
    cache->id = (kiln__entry_id){.key = kiln__hash((kiln__bytes){(char *)&parts, sizeof parts})};
    if (take(store, cache)) return true;
    if (errno != EAGAIN && errno != EACCES) return false;
  }
}

static bool make_folder(const kiln__store *store, kiln__tool_cache *cache) {
  kiln__path objects, folder;
  kiln__join(cache->path, kiln__entry_folder(store, cache->id, folder), cache->name);
  return kiln__store_mkdir(store, kiln__join(objects, store->root, "objects")) &&
         kiln__store_mkdir(store, folder) && kiln__store_mkdir(store, cache->path);
}

bool kiln__tool_cache_open(kiln__store *store, kiln__tool_cache *cache) {
  kiln__path path;
  cache->locks = kiln__store_create(store, kiln__join(path, store->root, "tool-locks"));
  if (cache->locks < 0) return false;
  bool is_taken = take_first_free(store, cache);
  if (is_taken) cache->pin = kiln__pin(store, cache->id.key);
  if (is_taken && make_folder(store, cache)) return true;
  int error = errno;
  if (is_taken) kiln__unpin(store, cache->pin);
  close(cache->locks);
  errno = error;
  return false;
}

/* A file with several names, as cargo makes, has its size divided among them. */
static bool add_size(void *bytes, const char *path, const char *name) {
  struct stat info;
  (void)name;
  if (lstat(path, &info) != 0) return true;
  uint64_t size = (uint64_t)info.st_blocks * STAT_BLOCK;
  *(uint64_t *)bytes += S_ISREG(info.st_mode) && info.st_nlink ? size / info.st_nlink : size;
  if (S_ISDIR(info.st_mode)) kiln__each_in(path, add_size, bytes);
  return true;
}

/* Measures the folder, and writes its record. Returns its size. */
static uint64_t measure(kiln__store *store, const kiln__tool_cache *cache) {
  kiln__reader none = kiln__read(kiln__text(""));
  kiln__entry entry = {.id = cache->id,
                       .source = KILN__UNCACHED,
                       .inputs = none,
                       .outputs = none,
                       .reason = "",
                       .log = kiln__text(""),
                       .backend = "tool cache",
                       .name = cache->name,
                       .revision = KILN__REVISION};
  double start = kiln__now();
  add_size(&entry.bytes, cache->path, "");
  entry.seconds = kiln__now() - start;
  entry.created = kiln__time_of_day();
  kiln__index_entry(store, &entry, (kiln__bytes){0});
  return entry.bytes;
}

void kiln__tool_cache_close(kiln__store *store, kiln__tool_cache *cache) {
  measurement last = last_measurement(store, cache);
  bool is_recent = fabs(kiln__time_of_day() - last.time) < REST_FACTOR * last.seconds;
  uint64_t bytes = is_recent ? last.bytes : measure(store, cache);
  kiln__entry_touch(store, cache->id);
  if (bytes > cache->max_bytes) delete_if_idle(store, cache);
  kiln__unpin(store, cache->pin);
  close(cache->locks);
}
