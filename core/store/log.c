#include "store/log.h"

#include "base/lease.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

/* A replacement can be left to the next writer, so it hardly waits. */
static const double PATIENCE = 0.05;
/* How long a retired log is kept if the kernel will not say whether it is open. */
enum { GRACE_SECONDS = 60 };

static char *in_logs(const kiln__store *store, kiln__path path, const char *name) {
  return kiln__format(path, "%s/logs/%s", store->root, name);
}

static char *path_of(const kiln__store *store, kiln__path path, kiln__log log) {
  return kiln__format(path, "%s/logs/%s/%s", store->root, log.kind, log.name);
}

static bool make_folder(const kiln__store *store, const char *name) {
  kiln__path path;
  return kiln__store_mkdir(store, in_logs(store, path, "")) &&
         kiln__store_mkdir(store, in_logs(store, path, name));
}

static bool add(const kiln__store *store, kiln__log log, kiln__bytes text) {
  kiln__path path;
  int fd = make_folder(store, log.kind) ? kiln__store_create(store, path_of(store, path, log)) : -1;
  if (fd < 0) return false;
  bool written = fcntl(fd, F_SETFL, O_APPEND) == 0 && kiln__write_all(fd, text);
  return close(fd) == 0 && written;
}

static bool may_be_written(int fd, const char *path, const struct stat *info) {
  kiln__writer found = kiln__seek_writer(fd, path);
  if (found != KILN__WRITER_UNKNOWN) return found == KILN__WRITER;
  return labs(time(NULL) - info->st_ctime) < GRACE_SECONDS;
}

static bool is_current(const kiln__store *store, kiln__log log, const struct stat *info) {
  kiln__path path;
  struct stat current;
  return stat(path_of(store, path, log), &current) == 0 && current.st_ino == info->st_ino;
}

/* Returns whether the retired file is no longer needed. After a crash it may still be the log. */
static bool carry_over(const kiln__store *store, kiln__log log, const char *path, int fd,
                       off_t size) {
  struct stat info;
  if (fstat(fd, &info) != 0) return false;
  if (is_current(store, log, &info)) return true;
  kiln__buffer late = {0};
  bool ok = !may_be_written(fd, path, &info) && lseek(fd, size, SEEK_SET) == size &&
            kiln__read_all(fd, &late) && (late.size == 0 || add(store, log, kiln__view(&late)));
  kiln__buffer_free(&late);
  return ok;
}

static bool settle_one(void *store, const char *path, const char *file_name) {
  char *after_size, kind[NAME_MAX + 1], name[NAME_MAX + 1];
  off_t size = strtoll(file_name, &after_size, 10);
  if (sscanf(after_size, ".%255[^.].%255s", kind, name) != 2) return true;
  int fd = open(path, O_RDONLY | O_CLOEXEC);
  if (fd < 0) return true;
  if (carry_over(store, (kiln__log){kind, name}, path, fd, size)) unlink(path);
  close(fd);
  return true;
}

static void settle(const kiln__store *store) {
  kiln__path folder;
  kiln__each_in(in_logs(store, folder, "retired"), settle_one, (void *)store);
}

/* Gives a descriptor for `unlock`, or -1. */
static int lock_and_settle(const kiln__store *store, double patience) {
  kiln__path folder;
  int lock = kiln__index_lock(in_logs(store, folder, ""), KILN__WRITE, patience);
  if (lock >= 0) settle(store);
  return lock;
}

static void unlock(int lock) {
  int error = errno;
  if (lock >= 0) kiln__index_unlock(lock);
  errno = error;
}

static bool note_any(void *found, const char *path, const char *name) {
  (void)path, (void)name;
  *(bool *)found = true;
  return false;
}

/* Readers call this, and seldom need the lock. */
void kiln__log_carry_over(const kiln__store *store) {
  kiln__path folder;
  bool is_needed = false;
  kiln__each_in(in_logs(store, folder, "retired"), note_any, &is_needed);
  if (is_needed) unlock(lock_and_settle(store, PATIENCE));
}

bool kiln__log_append(const kiln__store *store, kiln__log log, kiln__bytes text, double patience) {
  int lock = lock_and_settle(store, patience);
  bool ok = add(store, log, text);
  unlock(lock);
  return ok;
}

static bool holds(const char *path, kiln__bytes text) {
  kiln__buffer content = {0};
  bool is_same = (kiln__read_file(path, &content) || errno == ENOENT) &&
                 content.size == text.size &&
                 memcmp(kiln__view(&content).at, text.at, text.size) == 0;
  kiln__buffer_free(&content);
  if (!is_same) errno = EAGAIN;
  return is_same;
}

/* It is synced, or a power cut could leave an empty file in place of a sound log. */
static bool write_draft(const kiln__store *store, const char *path, kiln__bytes text) {
  unlink(path);
  int fd = kiln__store_create(store, path);
  if (fd < 0) return false;
  bool written = kiln__write_all(fd, text) && fsync(fd) == 0;
  return close(fd) == 0 && written;
}

static bool retire(const kiln__store *store, kiln__log log, size_t size) {
  kiln__path path, retired;
  kiln__format(retired, "%s/logs/retired/%zu.%s.%s", store->root, size, log.kind, log.name);
  return make_folder(store, "retired") && link(path_of(store, path, log), retired) == 0;
}

static bool swap(const kiln__store *store, kiln__log log, kiln__bytes old, kiln__bytes text) {
  kiln__path path, draft;
  /* With an empty file to retire, a log that is absent needs no steps of its own. */
  if (!holds(path_of(store, path, log), old) || !add(store, log, kiln__text(""))) return false;
  if (text.size == 0) return retire(store, log, old.size) && unlink(path) == 0;
  return write_draft(store, in_logs(store, draft, "draft"), text) && retire(store, log, old.size) &&
         rename(draft, path) == 0;
}

bool kiln__log_replace(const kiln__store *store, kiln__log log, kiln__bytes old, kiln__bytes text) {
  int lock = lock_and_settle(store, PATIENCE);
  bool ok = lock >= 0 && swap(store, log, old, text);
  if (ok) settle(store);
  unlock(lock);
  return ok;
}
