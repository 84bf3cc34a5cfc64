/* Locks, maps and checks the index for each transaction. Another process may have grown, replaced,
 * truncated or deleted the file since the last one. */
#include "store/index.h"

#include "base/clock.h"
#include "base/hash.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

enum { KEY_MAX = 1 + KILN__KEY_MAX, SPARE_MAP = 32 << 20, PAGE_MAX = 32 << 10 };

/* A transaction takes milliseconds at most, so a process that holds the lock for TIMEOUT seconds
 * must be stopped. Readers give up sooner, because they can go ahead without the lock. */
static const double TIMEOUT = 2;
static const double READER_TIMEOUT = 0.1;
/* After a timeout the holder is probably still stopped, so for a while the waits are short. */
static const double SHORT_TIMEOUT = 0.005;
static const double SHORT_WAITS_SECONDS = 10;

/* The folder is opened for each transaction, because a descriptor kept across a fork would share
 * the lock with the child. */
static int open_root(const char *root) {
  return open(root, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

static bool has_unlocked_readers(int lock) {
  struct flock any = {.l_type = F_WRLCK};
  return fcntl(lock, F_OFD_GETLK, &any) == 0 && any.l_type != F_UNLCK;
}

static bool try_lock(int lock, kiln__access access) {
  if (flock(lock, (access == KILN__WRITE ? LOCK_EX : LOCK_SH) | LOCK_NB) != 0) return false;
  if (access == KILN__READ || !has_unlocked_readers(lock)) return true;
  flock(lock, LOCK_UN);
  errno = EWOULDBLOCK;
  return false;
}

static int64_t last_written(int lock) {
  struct stat file;
  return fstatat(lock, "index", &file, 0) == 0 ? kiln__nanoseconds(file.st_mtim) : 0;
}

/* The interval grows with the time already waited, from 20 microseconds to 5 milliseconds. */
static double poll_interval(double waited) {
  return 2e-5 + (waited < 0.02 ? waited / 4 : 0.005);
}

/* Polls for the lock, since flock has no timeout. After a timeout errno is EWOULDBLOCK. */
static bool wait_for(int lock, kiln__access access, double timeout) {
  double start = kiln__now();
  double progress = start; /* when the index was last seen to change */
  for (int64_t seen = 0; !try_lock(lock, access);) {
    double now = kiln__now();
    if (errno != EWOULDBLOCK || now - progress > timeout) return false;
    int64_t written = access == KILN__WRITE ? last_written(lock) : 0;
    if (written != seen) progress = now;
    seen = written;
    kiln__sleep(poll_interval(now - start));
  }
  return true;
}

int kiln__index_lock(const char *root, kiln__access access, double timeout) {
  int lock = open_root(root);
  if (lock < 0 || wait_for(lock, access, timeout)) return lock;
  close(lock);
  return -1;
}

void kiln__index_unlock(int lock) {
  flock(lock, LOCK_UN);
  close(lock);
}

/* LMDB uses the system's page size, but at most 32 KiB. */
off_t kiln__index_header_size(void) {
  return 2 * (off_t)(getpagesize() < PAGE_MAX ? getpagesize() : PAGE_MAX);
}

static int descriptor_of(MDB_env *env) {
  int fd = -1;
  mdb_env_get_fd(env, &fd);
  return fd;
}

int kiln__index_open(const char *path, unsigned flags, size_t map_size, MDB_env **env) {
  int error = mdb_env_create(env);
  if (error) return error;
  /* The host may have closed its standard descriptors and still print to them. These placeholders
   * keep LMDB's file from taking one of those numbers. */
  int placeholders[STDERR_FILENO + 1];
  for (size_t i = 0; i < KILN__COUNT(placeholders); i++)
    placeholders[i] = open("/", O_PATH | O_CLOEXEC);
  mdb_env_set_mapsize(*env, map_size);
  error = mdb_env_open(*env, path, flags | MDB_NOSUBDIR | MDB_NOLOCK | MDB_NOSYNC, 0600);
  for (size_t i = 0; i < KILN__COUNT(placeholders); i++) close(placeholders[i]);
  if (error) {
    mdb_env_close(*env);
    *env = NULL;
    return error;
  }
  fcntl(descriptor_of(*env), F_SETFD, FD_CLOEXEC);
  return 0;
}

void kiln__index_close(kiln__index *index) {
  if (index->env) mdb_env_close(index->env);
  index->env = NULL;
}

static off_t size_in_use(MDB_env *env) {
  MDB_envinfo info;
  MDB_stat stats;
  mdb_env_info(env, &info);
  mdb_env_stat(env, &stats);
  return (off_t)((info.me_last_pgno + 1) * stats.ms_psize);
}

static bool can_map(size_t size) {
  void *room = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return room != MAP_FAILED && munmap(room, size) == 0;
}

/* Maps the current index file with room for any one transaction. The last mapping is reused if it
 * still serves. */
static int map(kiln__index *index, const struct stat *file) {
  kiln__path path;
  size_t wanted = 2 * (size_t)file->st_size + SPARE_MAP;
  pid_t self = getpid();
  bool is_current = index->env && index->owner == self && index->inode == file->st_ino;
  if (is_current && index->map_size >= wanted) return 0;
  kiln__index_close(index);
  index->owner = self;
  index->inode = file->st_ino;
  index->map_size = wanted + wanted / 2;
  int error =
      kiln__index_open(kiln__join(path, index->config.root, "index"),
                       index->config.writable ? 0 : MDB_RDONLY, index->map_size, &index->env);
  /* LMDB maps more than it was asked to only if the header claims more pages than the file has. */
  return error == ENOMEM && can_map(index->map_size) ? MDB_CORRUPTED : error;
}

/* Leaves either a whole index or no file, so that an empty file always means damage. */
static int create(kiln__index *index) {
  kiln__path path;
  MDB_env *env;
  int fd = kiln__open_or_create(kiln__join(path, index->config.root, "index"), index->config.mode);
  if (fd < 0) return errno;
  close(fd);
  int error = kiln__index_open(path, 0, SPARE_MAP, &env);
  if (error)
    unlink(path);
  else
    mdb_env_close(env);
  return error;
}

/* A flag set by damage would change the order of the keys, and hide every record without any
 * error. */
static int open_table(kiln__index *index) {
  unsigned flags = 0;
  int error = mdb_dbi_open(index->txn, NULL, 0, &index->dbi);
  if (!error) error = mdb_dbi_flags(index->txn, index->dbi, &flags);
  return !error && flags ? MDB_CORRUPTED : error;
}

/* Begins LMDB's transaction, with the lock held. Returns 0, an errno or an LMDB error code. */
static int start(kiln__index *index) {
  struct stat file;
  bool is_new = index->access == KILN__WRITE && faccessat(index->lock, "index", F_OK, 0) != 0;
  int error = is_new && errno == ENOENT ? create(index) : 0;
  if (error) return error;
  if (fstatat(index->lock, "index", &file, 0) != 0) return errno;
  /* Reading the map beyond the end of a truncated file would raise SIGBUS. */
  if (!S_ISREG(file.st_mode) || file.st_size < kiln__index_header_size()) return MDB_CORRUPTED;
  error = map(index, &file);
  if (error) return error;
  if ((uint64_t)file.st_size < (uint64_t)size_in_use(index->env)) return MDB_CORRUPTED;
  error =
      mdb_txn_begin(index->env, NULL, index->access == KILN__READ ? MDB_RDONLY : 0, &index->txn);
  if (error) return error;
  error = open_table(index);
  if (error) mdb_txn_abort(index->txn);
  return error;
}

/* Records an error. LMDB's own codes are negative, and only MDB_NOTFOUND occurs in a sound
 * index. */
static void fail(kiln__index *index, int error) {
  if (error == 0 || error == MDB_NOTFOUND) return;
  if (!index->error) index->error = error;
  if (error < 0 || error == EINVAL) index->damaged = true;
}

/* Releases the locks. Closing the descriptor is not enough, because a forked child may have a
 * copy. */
static void finish(kiln__index *index) {
  if (index->error) kiln__index_close(index);
  if (index->was_blocked) fcntl(index->lock, F_OFD_SETLK, &(struct flock){.l_type = F_UNLCK});
  kiln__index_unlock(index->lock);
  if (index->config.liveness) kiln__liveness_mark(index->config.liveness, false);
}

static bool enter(kiln__index *index) {
  if (index->config.liveness) kiln__liveness_mark(index->config.liveness, true);
  fail(index, start(index));
  if (index->error) finish(index);
  return !index->error;
}

static bool begin_within(kiln__index *index, double timeout) {
  index->error = 0;
  index->damaged = false;
  index->lock = kiln__index_lock(index->config.root, index->access, timeout);
  if (index->lock < 0) return false;
  index->short_waits_until = 0;
  index->was_blocked = false;
  return enter(index);
}

static bool is_busy(const kiln__index *index) {
  return index->lock < 0 && errno == EWOULDBLOCK;
}

static bool begin_unlocked(kiln__index *index) {
  index->was_blocked = true;
  index->lock = open_root(index->config.root);
  if (index->lock < 0) return false;
  if (fcntl(index->lock, F_OFD_SETLK, &(struct flock){.l_type = F_RDLCK}) == 0) return enter(index);
  close(index->lock);
  return false;
}

/* An unlocked reader may find the file half created or half grown. It then waits for the lock as a
 * writer does. */
bool kiln__index_begin(kiln__index *index, kiln__index_config config, kiln__access access) {
  index->config = config;
  index->access = access;
  if (access == KILN__READ) {
    double reader_timeout = index->was_blocked ? SHORT_TIMEOUT : READER_TIMEOUT;
    if (begin_within(index, reader_timeout)) return true;
    if (!is_busy(index)) return false;
    if (begin_unlocked(index)) return true;
  }
  double timeout = kiln__now() < index->short_waits_until ? SHORT_TIMEOUT : TIMEOUT;
  if (begin_within(index, timeout)) return true;
  if (is_busy(index)) index->short_waits_until = kiln__now() + SHORT_WAITS_SECONDS;
  return false;
}

/* LMDB does not write final pages that it allocated and freed in one transaction. The file is
 * extended to cover them, or it would look truncated. */
static void pad(MDB_env *env) {
  struct stat file;
  if (fstat(descriptor_of(env), &file) == 0 && file.st_size < size_in_use(env))
    (void)!ftruncate(descriptor_of(env), size_in_use(env));
}

bool kiln__index_end(kiln__index *index) {
  if (index->access == KILN__READ || index->error) {
    mdb_txn_abort(index->txn);
  } else {
    int error = mdb_txn_commit(index->txn);
    fail(index, error == EIO ? ENOSPC : error); /* LMDB reports a short write as EIO. */
    if (!index->error) pad(index->env);
  }
  finish(index);
  return !index->error;
}

static MDB_val full_key(char room[KEY_MAX], kiln__table table, kiln__bytes key) {
  room[0] = (char)table;
  memcpy(room + 1, key.at, key.size);
  return (MDB_val){key.size + 1, room};
}

static uint64_t checksum(MDB_val key, const void *value, size_t size) {
  return kiln__hash64(key.mv_data, key.mv_size) ^ kiln__hash64(value, size);
}

bool kiln__record_is_sound(MDB_val key, MDB_val value) {
  uint64_t sum;
  if (key.mv_size == 0 || key.mv_size > KEY_MAX) return false;
  if (value.mv_size < sizeof sum || value.mv_size > KILN__ITEM_MAX) return false;
  memcpy(&sum, (char *)value.mv_data + value.mv_size - sizeof sum, sizeof sum);
  return sum == checksum(key, value.mv_data, value.mv_size - sizeof sum);
}

/* Verifies a stored value and strips its checksum. */
static bool unwrap(kiln__index *index, MDB_val key, MDB_val stored, kiln__bytes *value) {
  bool sound = kiln__record_is_sound(key, stored);
  if (sound) *value = (kiln__bytes){stored.mv_data, stored.mv_size - sizeof(uint64_t)};
  if (!sound) index->damaged = true;
  return sound;
}

bool kiln__get(kiln__index *index, kiln__table table, kiln__bytes key, kiln__bytes *value) {
  char room[KEY_MAX];
  MDB_val name = full_key(room, table, key);
  MDB_val stored;
  int error = index->error ? index->error : mdb_get(index->txn, index->dbi, &name, &stored);
  fail(index, error);
  return !error && unwrap(index, name, stored, value);
}

void kiln__put(kiln__index *index, kiln__table table, kiln__bytes key, kiln__bytes value) {
  char room[KEY_MAX];
  MDB_val name = full_key(room, table, key);
  MDB_val stored = {value.size + sizeof(uint64_t), NULL};
  if (!index->error) fail(index, mdb_put(index->txn, index->dbi, &name, &stored, MDB_RESERVE));
  if (index->error || !stored.mv_data) return;
  uint64_t sum = checksum(name, value.at, value.size);
  memcpy(stored.mv_data, value.at, value.size);
  memcpy((char *)stored.mv_data + value.size, &sum, sizeof sum);
}

void kiln__drop(kiln__index *index, kiln__table table, kiln__bytes key) {
  char room[KEY_MAX];
  MDB_val name = full_key(room, table, key);
  if (!index->error) fail(index, mdb_del(index->txn, index->dbi, &name, NULL));
}

size_t kiln__scan_range(kiln__index *index, kiln__table table, kiln__range range,
                        kiln__record_visitor *visit, void *context) {
  char room[KEY_MAX];
  MDB_cursor *cursor = NULL;
  MDB_val name = full_key(room, table, range.first);
  MDB_val stored;
  size_t count = 0;
  int error = index->error ? index->error : mdb_cursor_open(index->txn, index->dbi, &cursor);
  for (; !error && count < range.limit; count++) {
    error = mdb_cursor_get(cursor, &name, &stored, count ? MDB_NEXT : MDB_SET_RANGE);
    if (error) break;
    if (name.mv_size <= range.common || memcmp(name.mv_data, room, 1 + range.common) != 0) break;
    kiln__bytes key = {(char *)name.mv_data + 1, name.mv_size - 1};
    kiln__bytes value;
    if (!unwrap(index, name, stored, &value)) continue;
    if (!visit(context, key, value)) error = mdb_cursor_del(cursor, 0);
  }
  if (cursor) mdb_cursor_close(cursor);
  fail(index, error);
  return count;
}

void kiln__scan(kiln__index *index, kiln__table table, kiln__bytes prefix,
                kiln__record_visitor *visit, void *context) {
  kiln__scan_range(index, table, (kiln__range){prefix, prefix.size, SIZE_MAX}, visit, context);
}

bool kiln__is_kiln_index(const char *root) {
  MDB_cursor *cursor = NULL;
  MDB_val key, value;
  kiln__index index = {0};
  if (!kiln__index_begin(&index, (kiln__index_config){.root = root}, KILN__READ)) return false;
  int error = mdb_cursor_open(index.txn, index.dbi, &cursor);
  if (!error) error = mdb_cursor_get(cursor, &key, &value, MDB_FIRST);
  bool is_kilns = error ? error == MDB_NOTFOUND : kiln__record_is_sound(key, value);
  if (cursor) mdb_cursor_close(cursor);
  kiln__index_end(&index);
  kiln__index_close(&index);
  return is_kilns;
}
