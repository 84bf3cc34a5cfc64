#include "store/repair.h"

#include "store/evict.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PATIENCE_SECONDS = 10, COPY_SECONDS = 60, BATCH = 256, SPARE_MAP = 32 << 20 };

/* Commits a batch at a time, so that what was copied before a crash is kept. Returns MDB_NOTFOUND
 * after the last. */
static int copy_batch(MDB_cursor *from, MDB_cursor_op step, MDB_env *to) {
  MDB_txn *txn;
  MDB_dbi dbi;
  MDB_val key, value;
  if (mdb_txn_begin(to, NULL, 0, &txn) || mdb_dbi_open(txn, NULL, 0, &dbi)) return EIO;
  int error = 0;
  for (int seen = 0; seen < BATCH && !(error = mdb_cursor_get(from, &key, &value, step)); seen++)
    if (kiln__record_is_sound(key, value)) mdb_put(txn, dbi, &key, &value, 0);
  return mdb_txn_commit(txn) ? EIO : error;
}

/* Runs in a process of its own, which damage may kill; exiting is its clean-up. */
static bool copy_records(const char *old_path, const char *new_path, MDB_cursor_op step) {
  MDB_env *from, *to;
  MDB_txn *txn;
  MDB_dbi dbi;
  MDB_cursor *cursor;
  struct stat file;
  prctl(PR_SET_DUMPABLE, 0);
  signal(SIGBUS, SIG_DFL); /* Such a death is expected, and nothing for a sanitizer to report. */
  signal(SIGSEGV, SIG_DFL);
  alarm(COPY_SECONDS);
  if (stat(old_path, &file) != 0) return false;
  size_t map_size = 2 * (size_t)file.st_size + SPARE_MAP;
  if (kiln__index_open(old_path, MDB_RDONLY, map_size, &from) ||
      kiln__index_open(new_path, 0, map_size, &to) || mdb_txn_begin(from, NULL, MDB_RDONLY, &txn) ||
      mdb_dbi_open(txn, NULL, 0, &dbi) || mdb_cursor_open(txn, dbi, &cursor))
    return false;
  int error = 0;
  while (!error) {
    error = copy_batch(cursor, step, to);
    utimensat(AT_FDCWD, old_path, NULL, 0); /* Writers go on waiting while this moves. */
  }
  return error == MDB_NOTFOUND;
}

/* Returns whether it got to the end. */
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

static bool replace_index(kiln__store *store) {
  kiln__path old_path, new_path, scratch;
  kiln__join(old_path, store->root, "index");
  int fd = kiln__scratch(store, scratch)
               ? kiln__store_create(store, kiln__join(new_path, scratch, "index"))
               : -1;
  if (fd < 0) return discard_index(old_path);
  close(fd);
  /* Without what lies beyond a ruined page, such as the facts, no entry would be of any use. */
  if (!run_copier(old_path, new_path, MDB_NEXT)) run_copier(old_path, new_path, MDB_PREV);
  struct stat copy;
  bool has_header = stat(new_path, &copy) == 0 && copy.st_size >= kiln__index_header_size();
  return (has_header && rename(new_path, old_path) == 0) || discard_index(old_path);
}

bool kiln__rebuild_index(kiln__store *store) {
  int lock = kiln__index_lock(store->root, KILN__WRITE, PATIENCE_SECONDS);
  if (lock < 0) return false;
  bool replaced = replace_index(store);
  kiln__index_unlock(lock);
  return replaced && kiln__prune(store, KILN__UNBOUNDED);
}
