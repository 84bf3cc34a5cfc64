/* Appends to logs, and replaces them without losing a concurrent append. */
#include "store/log.h"

#include "base/lease.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

/* Shortening a log is never urgent, since the next writer will try again. So it waits only briefly
 * for the lock. */
static const double REPLACE_TIMEOUT = 0.05;
/* An old file is kept this long if the kernel will not say whether it is open. */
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

static bool append(const kiln__store *store, kiln__log log, kiln__bytes text) {
  kiln__path path;
  if (!make_folder(store, log.kind)) return false;
  int fd = kiln__store_create(store, path_of(store, path, log));
  if (fd < 0) return false;
  bool written = fcntl(fd, F_SETFL, O_APPEND) == 0 && kiln__write_all(fd, text);
  return close(fd) == 0 && written;
}

static bool may_be_written(int fd, const char *path, const struct stat *info) {
  kiln__writer found = kiln__find_writer(fd, path);
  if (found != KILN__WRITER_UNKNOWN) return found == KILN__WRITER;
  return labs(time(NULL) - info->st_ctime) < GRACE_SECONDS;
}

static bool is_current(const kiln__store *store, kiln__log log, const struct stat *info) {
  kiln__path path;
  struct stat current;
  return stat(path_of(store, path, log), &current) == 0 && current.st_ino == info->st_ino;
}

/* Appends to the log whatever follows the first `size` bytes of its old file, and returns whether
 * the old file can be deleted. A replacement links the old file into retired/ before it renames the
 * new one over it, so after a crash in between, the old file is still the log itself. */
static bool carry_over(const kiln__store *store, kiln__log log, const char *path, int fd,
                       off_t size) {
  struct stat info;
  if (fstat(fd, &info) != 0) return false;
  if (is_current(store, log, &info)) return true;
  if (may_be_written(fd, path, &info) || lseek(fd, size, SEEK_SET) != size) return false;
  kiln__buffer late = {0};
  bool ok = kiln__read_all(fd, &late);
  if (ok && late.size) ok = append(store, log, kiln__view(&late));
  kiln__buffer_free(&late);
  return ok;
}

static bool carry_over_one(void *store, const char *path, const char *file_name) {
  char *after_size, kind[NAME_MAX + 1], name[NAME_MAX + 1];
  off_t size = strtoll(file_name, &after_size, 10);
  if (sscanf(after_size, ".%255[^.].%255s", kind, name) != 2) return true;
  int fd = open(path, O_RDONLY | O_CLOEXEC);
  if (fd < 0) return true;
  if (carry_over(store, (kiln__log){kind, name}, path, fd, size)) unlink(path);
  close(fd);
  return true;
}

static void carry_over_all(const kiln__store *store) {
  kiln__path folder;
  kiln__each_in(in_logs(store, folder, "retired"), carry_over_one, (void *)store);
}

/* Returns the lock's descriptor for `unlock`, or -1 if the lock could not be taken. */
static int lock_and_carry_over(const kiln__store *store, double timeout) {
  kiln__path folder;
  int lock = kiln__index_lock(in_logs(store, folder, ""), KILN__WRITE, timeout);
  if (lock >= 0) carry_over_all(store);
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

/* There is seldom an old file, so readers seldom need the lock. */
void kiln__log_carry_over(const kiln__store *store) {
  kiln__path folder;
  bool is_needed = false;
  kiln__each_in(in_logs(store, folder, "retired"), note_any, &is_needed);
  if (is_needed) unlock(lock_and_carry_over(store, REPLACE_TIMEOUT));
}

bool kiln__log_append(const kiln__store *store, kiln__log log, kiln__bytes text, double timeout) {
  int lock = lock_and_carry_over(store, timeout);
  bool ok = append(store, log, text);
  unlock(lock);
  return ok;
}

/* Whether a file equals `text`; an absent file counts as empty. If not, errno is EAGAIN. */
static bool has_content(const char *path, kiln__bytes text) {
  kiln__buffer content = {0};
  bool is_same = (kiln__read_file(path, &content) || errno == ENOENT) &&
                 content.size == text.size &&
                 memcmp(kiln__view(&content).at, text.at, text.size) == 0;
  kiln__buffer_free(&content);
  if (!is_same) errno = EAGAIN;
  return is_same;
}

/* The draft is synced, because a power cut could otherwise leave an empty file in place of a sound
 * log. */
static bool write_draft(const kiln__store *store, const char *path, kiln__bytes text) {
  unlink(path);
  int fd = kiln__store_create(store, path);
  if (fd < 0) return false;
  bool written = kiln__write_all(fd, text) && fsync(fd) == 0;
  return close(fd) == 0 && written;
}

static bool keep_old_file(const kiln__store *store, kiln__log log, size_t size) {
  kiln__path path, old_file;
  kiln__format(old_file, "%s/logs/retired/%zu.%s.%s", store->root, size, log.kind, log.name);
  return make_folder(store, "retired") && link(path_of(store, path, log), old_file) == 0;
}

static bool replace(const kiln__store *store, kiln__log log, kiln__bytes old, kiln__bytes text) {
  kiln__path path, draft;
  if (!has_content(path_of(store, path, log), old)) return false;
  /* An absent log is created empty, so that it needs no special case below. */
  if (!append(store, log, kiln__text(""))) return false;
  if (text.size && !write_draft(store, in_logs(store, draft, "draft"), text)) return false;
  if (!keep_old_file(store, log, old.size)) return false;
  return text.size ? rename(draft, path) == 0 : unlink(path) == 0;
}

bool kiln__log_replace(const kiln__store *store, kiln__log log, kiln__bytes old, kiln__bytes text) {
  int lock = lock_and_carry_over(store, REPLACE_TIMEOUT);
  bool ok = lock >= 0 && replace(store, log, old, text);
  if (ok) carry_over_all(store);
  unlock(lock);
  return ok;
}
