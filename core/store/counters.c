/* Locks, updates and sums the rows that counters.h describes. */
#include "store/counters.h"

#include "base/files.h"
#include "base/locks.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

/* Processes start their search at different rows, so that most find one at the first try. */
enum { FIRST_ROWS = 16, ROWS_MAX = 1 << 14, READ_ATTEMPTS = 3 };

typedef struct {
  uint64_t checksum;
  kiln__counts counts;
} stored_row;

static char *path_of(const kiln__store *store, const char *name, kiln__path path) {
  return kiln__format(path, "%s/counters/%s", store->root, name);
}

/* Reads a row, as zeros if it is unused or damaged. Returns false at the end of the file. A read
 * that overlaps another process's write may be torn, so a wrong checksum is read again. */
static bool read_row(int fd, off_t offset, kiln__counts *counts) {
  *counts = (kiln__counts){0};
  for (int attempt = 0; attempt < READ_ATTEMPTS; attempt++) {
    stored_row row;
    if (pread(fd, &row, sizeof row, offset) != sizeof row) return false;
    if (row.checksum == kiln__hash64(&row.counts, sizeof row.counts)) {
      *counts = row.counts;
      counts->note[KILN__NOTE_SIZE - 1] = '\0';
      break;
    }
  }
  return true;
}

static void write_row(const kiln__counter_row *row) {
  stored_row stored = {kiln__hash64(&row->counts, sizeof row->counts), row->counts};
  if (kiln__is_size_allowed((uint64_t)row->offset + sizeof stored))
    (void)!pwrite(row->fd, &stored, sizeof stored, row->offset);
}

/* Returns the offset of the row that it has locked, or -1. */
static off_t lock_free_row(int fd) {
  for (off_t i = getpid() % FIRST_ROWS; i < ROWS_MAX; i++) {
    struct flock lock = {.l_type = F_WRLCK, .l_start = i * (off_t)sizeof(stored_row), .l_len = 1};
    if (kiln__set_lock(fd, lock)) return lock.l_start;
    if (errno != EAGAIN && errno != EACCES) break;
  }
  return -1;
}

static int open_set(const kiln__store *store, const char *name) {
  kiln__path path, folder;
  int fd = kiln__store_create(store, path_of(store, name, path));
  if (fd >= 0 || !kiln__store_mkdir(store, path_of(store, "", folder))) return fd;
  return kiln__store_create(store, path);
}

static bool take_row(const kiln__store *store, kiln__counter_row *row, const char *name) {
  row->fd = open_set(store, name);
  if (row->fd < 0) return false;
  row->offset = fstat(row->fd, &row->file) == 0 ? lock_free_row(row->fd) : -1;
  if (row->offset < 0) {
    close(row->fd);
    return false;
  }
  row->owner = getpid();
  snprintf(row->name, sizeof row->name, "%s", name);
  read_row(row->fd, row->offset, &row->counts);
  return true;
}

/* A host may have closed the row's descriptor, and opened a file of its own under that number. */
static bool is_open(const kiln__counter_row *row, struct stat *now) {
  return row->owner && fstat(row->fd, now) == 0 && now->st_ino == row->file.st_ino &&
         now->st_dev == row->file.st_dev;
}

void kiln__release_row(kiln__counter_row *row) {
  struct stat now;
  if (is_open(row, &now)) close(row->fd);
  row->owner = 0;
}

static void add(kiln__counts *sums, const kiln__counts *added) {
  for (size_t i = 0; i < KILN__COUNTERS; i++) sums->values[i] += added->values[i];
  if (added->note[0]) memcpy(sums->note, added->note, sizeof sums->note);
}

void kiln__count(const kiln__store *store, kiln__counter_row *row, const char *name,
                 const kiln__counts *added) {
  struct stat now;
  if (!store->writable) return;
  bool is_held = is_open(row, &now) && now.st_nlink > 0 && row->owner == getpid() &&
                 kiln__equal(row->name, name);
  if (!is_held) {
    kiln__release_row(row);
    if (!take_row(store, row, name)) return;
  }
  add(&row->counts, added);
  write_row(row);
}

kiln__counts kiln__read_counts(const kiln__store *store, const char *name) {
  kiln__path path;
  kiln__counts sums = {0}, row;
  int fd = open(path_of(store, name, path), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (fd < 0) return sums;
  for (off_t i = 0; i < ROWS_MAX && read_row(fd, i * (off_t)sizeof(stored_row), &row); i++)
    add(&sums, &row);
  close(fd);
  return sums;
}
