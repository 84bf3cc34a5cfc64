/* Copies the index in a child process, from the first record on and, if that fails, from the last
 * record back. */
#include "store/repair.h"

#include "store/evict.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LOCK_SECONDS = 10, COPY_SECONDS = 60, BATCH = 256, SPARE_MAP = 32 << 20 };

/* Copies and commits one batch, so that the records copied before a crash are kept. `step` is
 * MDB_NEXT or MDB_PREV. Returns MDB_NOTFOUND after the last record. */
static int copy_batch(MDB_cursor *from, MDB_cursor_op step, MDB_env *to) {
  MDB_txn *txn;
  MDB_dbi dbi;
  MDB_val key, value;
  if (mdb_txn_begin(to, NULL, 0, &txn) || mdb_dbi_open(txn, NULL, 0, &dbi)) return EIO;
  int error = 0;
  for (int seen = 0; seen < BATCH; seen++) {
    error = mdb_cursor_get(from, &key, &value, step);
    if (error) break;
    if (kiln__record_is_sound(key, value)) mdb_put(txn, dbi, &key, &value, 0);
  }
  return mdb_txn_commit(txn) ? EIO : error;
}

/* Runs in a child process, which damage may kill. It frees nothing, because the child exits at
 * once. */
static bool copy_records(const char *old_path, const char *new_path, MDB_cursor_op step) {
  MDB_env *from, *to;
  MDB_txn *txn;
  MDB_dbi dbi;
  MDB_cursor *cursor;
  struct stat file;
  prctl(PR_SET_DUMPABLE, 0);
  signal(SIGBUS, SIG_DFL); /* A crash is expected here, so a sanitizer must not report it. */
  signal(SIGSEGV, SIG_DFL);
  alarm(COPY_SECONDS);
  if (stat(old_path, &file) != 0) return false;
  size_t map_size = 2 * (size_t)file.st_size + SPARE_MAP;
  if (kiln__index_open(old_path, MDB_RDONLY, map_size, &from)) return false;
  if (kiln__index_open(new_path, 0, map_size, &to)) return false;
  if (mdb_txn_begin(from, NULL, MDB_RDONLY, &txn)) return false;
  if (mdb_dbi_open(txn, NULL, 0, &dbi)) return false;
  if (mdb_cursor_open(txn, dbi, &cursor)) return false;
  int error = 0;
  while (!error) {
    error = copy_batch(cursor, step, to);
    utimensat(AT_FDCWD, old_path, NULL, 0); /* Writers keep waiting while the mtime moves. */
  }
  return error == MDB_NOTFOUND;
}

/* Returns whether the child copied every record. */
static bool run_copier(const char *old_path, const char *new_path, MDB_cursor_op step) {
  int status = -1;
  pid_t copier = fork();
  if (copier == 0) _exit(!copy_records(old_path, new_path, step));
  if (copier > 0) TEMP_FAILURE_RETRY(waitpid(copier, &status, 0));
  return status == 0;
}

static bool discard_index(const char *path) {
  return unlink(path) == 0 || errno == ENOENT;
}

/* If no copy can be made, the index is deleted, which leaves an empty cache. */
static bool replace_index(kiln__store *store) {
  kiln__path old_path, new_path, scratch;
  kiln__join(old_path, store->root, "index");
  if (!kiln__scratch(store, scratch)) return discard_index(old_path);
  int fd = kiln__store_create(store, kiln__join(new_path, scratch, "index"));
  if (fd < 0) return discard_index(old_path);
  close(fd);
  /* The manifests may lie beyond a ruined page, and without them every entry is useless. */
  if (!run_copier(old_path, new_path, MDB_NEXT)) run_copier(old_path, new_path, MDB_PREV);
  struct stat copy;
  bool has_header = stat(new_path, &copy) == 0 && copy.st_size >= kiln__index_header_size();
  if (has_header && rename(new_path, old_path) == 0) return true;
  return discard_index(old_path);
}

bool kiln__rebuild_index(kiln__store *store) {
  int lock = kiln__index_lock(store->root, KILN__WRITE, LOCK_SECONDS);
  if (lock < 0) return false;
  bool replaced = replace_index(store);
  kiln__index_unlock(lock);
  return replaced && kiln__prune(store, KILN__UNBOUNDED);
}
