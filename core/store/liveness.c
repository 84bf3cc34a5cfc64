/* Writes this process's liveness file, and reads and sweeps those of other processes. */
#include "store/liveness.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

enum { HEADER_SIZE = sizeof(kiln__digest), ATTEMPTS = 100 };

bool kiln__is_liveness_name(const char *name, const char *suffix) {
  return kiln__starts_with_digest(name) && kiln__equal(name + KILN__HEX_DIGITS, suffix);
}

static char *file_of(const kiln__liveness *self, kiln__path path) {
  return kiln__join(path, self->folder, self->name);
}

char *kiln__liveness_folder(const kiln__liveness *self, kiln__path folder) {
  return kiln__format(folder, "%s/%s.d", self->folder, self->name);
}

/* Whether the file is still at its path. The cache may have been deleted, moved away, or replaced
 * with a copy. */
static bool is_in_place(const kiln__liveness *self) {
  kiln__path path;
  struct stat info;
  return lstat(file_of(self, path), &info) == 0 && info.st_dev == self->device &&
         info.st_ino == self->inode;
}

/* The probe takes a shared lock, so that two processes that ask at once get the same answer. */
static bool is_dead(int fd) {
  return flock(fd, LOCK_SH | LOCK_NB) == 0;
}

/* Checks that other processes can see our lock. On a file system where flock does nothing, writers
 * would wreck the index and sweep each other's work away. */
static bool looks_alive(const char *path) {
  int fd = open(path, O_RDONLY | O_CLOEXEC);
  if (fd < 0) return false;
  bool alive = !is_dead(fd);
  close(fd);
  return alive;
}

/* A sweep may delete the new file before it is locked, so the result is checked and retried. */
static int create_locked(kiln__liveness *self) {
  kiln__path path;
  for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
    kiln__to_hex(self->name, kiln__unique());
    int fd = kiln__open_or_create(file_of(self, path), self->mode);
    if (fd < 0) return fd;
    if (flock(fd, LOCK_EX | LOCK_NB) == 0 && looks_alive(path)) return fd;
    unlink(path);
    close(fd);
  }
  errno = ENOLCK;
  return -1;
}

static bool write_keys(const kiln__liveness *self, size_t offset, size_t size) {
  if (size == 0) return true;
  off_t file_offset = (off_t)(HEADER_SIZE + offset);
  return pwrite(self->fd, self->keys.at + offset, size, file_offset) == (ssize_t)size;
}

/* Writes the pins that the file lacks, because they are new or because they met a full disk. */
static void flush(kiln__liveness *self) {
  if (write_keys(self, self->written, self->keys.size - self->written))
    self->written = self->keys.size;
}

static bool replace_file(kiln__liveness *self) {
  struct stat info = {0};
  if (self->owner) close(self->fd);
  self->fd = create_locked(self);
  self->owner = self->fd < 0 ? 0 : getpid();
  if (self->owner) fstat(self->fd, &info);
  self->device = info.st_dev;
  self->inode = info.st_ino;
  self->written = 0;
  if (self->owner) flush(self);
  return self->owner != 0;
}

bool kiln__liveness_enter(kiln__liveness *self, const char *folder, mode_t mode) {
  kiln__format(self->folder, "%s", folder);
  self->mode = mode;
  return replace_file(self);
}

/* Returns whether this process has a file. A forked child is given one of its own here. */
static bool ensure_own_file(kiln__liveness *self) {
  if (self->owner == getpid()) return true;
  return self->owner && is_in_place(self) && replace_file(self);
}

bool kiln__liveness_check(kiln__liveness *self) {
  if (!ensure_own_file(self) || !is_in_place(self)) return false;
  flush(self);
  return true;
}

void kiln__liveness_leave(kiln__liveness *self) {
  kiln__path path;
  if (self->owner == getpid() && kiln__remove_tree(kiln__liveness_folder(self, path)))
    unlink(file_of(self, path));
  if (self->owner) close(self->fd);
  kiln__buffer_free(&self->keys);
  kiln__buffer_free(&self->vacant);
  self->owner = 0;
  self->written = 0;
}

void kiln__liveness_mark(kiln__liveness *self, bool inside_index) {
  if (ensure_own_file(self)) (void)!pwrite(self->fd, &inside_index, 1, 0);
}

static void set_key(kiln__liveness *self, size_t offset, kiln__digest key) {
  memcpy(self->keys.at + offset, &key, sizeof key);
  if (!ensure_own_file(self)) return;
  if (offset < self->written && !write_keys(self, offset, sizeof key)) self->written = offset;
  flush(self);
}

/* A pin's handle is the offset of its key in `keys`. */
size_t kiln__liveness_pin(kiln__liveness *self, kiln__digest key) {
  size_t offset = self->keys.size;
  if (self->vacant.size) {
    self->vacant.size -= sizeof offset;
    memcpy(&offset, self->vacant.at + self->vacant.size, sizeof offset);
  } else {
    kiln__append(&self->keys, &key, sizeof key);
  }
  if (offset >= self->keys.size) return SIZE_MAX;
  set_key(self, offset, key);
  return offset;
}

void kiln__liveness_unpin(kiln__liveness *self, size_t pin) {
  if (pin >= self->keys.size) return;
  set_key(self, pin, (kiln__digest){0});
  kiln__append(&self->vacant, &pin, sizeof pin);
}

static int open_liveness_file(const char *path) {
  return open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
}

static bool add_keys(kiln__map *keys, const kiln__buffer *list, size_t start) {
  for (size_t at = start; at + sizeof(kiln__digest) <= list->size; at += sizeof(kiln__digest))
    if (!kiln__map_add(keys, (kiln__bytes){list->at + at, sizeof(kiln__digest)}, 0)) return false;
  return true;
}

static bool add_pins_of_file(void *keys, const char *path, const char *name) {
  kiln__buffer file = {0};
  if (!kiln__is_liveness_name(name, "")) return true;
  int fd = open_liveness_file(path);
  /* The file may be gone, or so new that its owner has not set its mode yet. */
  if (fd < 0) return errno == ENOENT || errno == EACCES;
  bool ok = is_dead(fd) || (kiln__read_all(fd, &file) && add_keys(keys, &file, HEADER_SIZE));
  kiln__buffer_free(&file);
  close(fd);
  return ok;
}

/* This process's own pins are taken from memory too, because on a full disk its file lags. */
bool kiln__pinned_keys(const kiln__liveness *self, kiln__map *keys) {
  return add_keys(keys, &self->keys, 0) && kiln__each_in(self->folder, add_pins_of_file, keys);
}

/* A scratch folder is made after its owner's liveness file, so one without a file is abandoned. */
static void sweep_scratch(const char *path) {
  kiln__path owner;
  kiln__format(owner, "%.*s", (int)(strrchr(path, '.') - path), path);
  if (access(owner, F_OK) != 0 && errno == ENOENT) kiln__remove_tree(path);
}

typedef struct {
  void (*repair)(void *context);
  void *context;
} sweep;

static bool sweep_one(void *context, const char *path, const char *name) {
  const sweep *self = context;
  char inside_index = 0;
  if (kiln__is_liveness_name(name, ".d")) sweep_scratch(path);
  if (!kiln__is_liveness_name(name, "")) return true;
  int fd = open_liveness_file(path);
  if (fd < 0) return true;
  if (is_dead(fd)) {
    if (read(fd, &inside_index, 1) == 1 && inside_index) self->repair(self->context);
    unlink(path); /* The scratch folder's name sorts next, so the same sweep removes it. */
  }
  close(fd);
  return true;
}

void kiln__liveness_sweep(const kiln__liveness *self, void (*repair)(void *), void *context) {
  kiln__each_in(self->folder, sweep_one, &(sweep){repair, context});
}
