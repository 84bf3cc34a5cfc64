#include "store/liveness.h"

#include "store/layout.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

enum { MARK_SIZE = sizeof(kiln__digest), ATTEMPTS = 100 };

static char *file_of(const kiln__store *store, kiln__path path, const char *suffix) {
  return kiln__format(path, "%s/live/%s%s", store->root, store->liveness.name, suffix);
}

/* The cache may have been deleted, moved away, or replaced with a copy. */
static bool is_in_place(const kiln__store *store) {
  kiln__path live, path;
  struct stat info;
  kiln__join(path, kiln__join(live, store->root, "live"), store->liveness.name);
  return lstat(path, &info) == 0 && info.st_dev == store->liveness.device &&
         info.st_ino == store->liveness.inode;
}

/* A shared lock, so that two who ask at once get the same answer. */
static bool is_dead(int fd) {
  return flock(fd, LOCK_SH | LOCK_NB) == 0;
}

/* Where locks do nothing, writers would wreck the index and sweep each other's work away. */
static bool looks_alive(const char *path) {
  int fd = open(path, O_RDONLY | O_CLOEXEC);
  if (fd < 0) return false;
  bool alive = !is_dead(fd);
  close(fd);
  return alive;
}

/* A sweep takes a file that is not locked yet for a dead process's, so check and try again. */
static int create_locked(kiln__store *store) {
  kiln__path path;
  for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
    kiln__to_hex(store->liveness.name, kiln__unique());
    int fd = kiln__store_create(store, file_of(store, path, ""));
    if (fd < 0 || (flock(fd, LOCK_EX | LOCK_NB) == 0 && looks_alive(path))) return fd;
    unlink(path);
    close(fd);
  }
  errno = ENOLCK;
  return -1;
}

static bool write_keys(const kiln__liveness *self, size_t place, size_t size) {
  return size == 0 ||
         pwrite(self->fd, self->keys.at + place, size, (off_t)(MARK_SIZE + place)) == (ssize_t)size;
}

static void catch_up(kiln__liveness *self) {
  if (write_keys(self, self->written, self->keys.size - self->written))
    self->written = self->keys.size;
}

bool kiln__liveness_enter(kiln__store *store) {
  kiln__liveness *self = &store->liveness;
  struct stat info = {0};
  if (self->owner) close(self->fd);
  self->fd = create_locked(store);
  self->owner = self->fd < 0 ? 0 : getpid();
  if (self->owner) fstat(self->fd, &info);
  self->device = info.st_dev;
  self->inode = info.st_ino;
  self->written = 0;
  if (self->owner) catch_up(self);
  return self->owner != 0;
}

/* A forked child gets a file of its own. */
static bool is_present(kiln__store *store) {
  const kiln__liveness *self = &store->liveness;
  return self->owner == getpid() ||
         (self->owner && is_in_place(store) && kiln__liveness_enter(store));
}

bool kiln__liveness_check(kiln__store *store) {
  kiln__liveness *self = &store->liveness;
  if (!is_present(store) || !is_in_place(store)) return false;
  catch_up(self);
  return true;
}

void kiln__liveness_leave(kiln__store *store) {
  kiln__liveness *self = &store->liveness;
  kiln__path path;
  if (self->owner == getpid() && kiln__remove_tree(file_of(store, path, ".d")))
    unlink(file_of(store, path, ""));
  if (self->owner) close(self->fd);
  kiln__buffer_free(&self->keys);
  kiln__buffer_free(&self->vacant);
  self->owner = 0;
  self->written = 0;
  store->writable = false;
}

void kiln__liveness_mark(kiln__store *store, bool inside_index) {
  if (is_present(store)) (void)!pwrite(store->liveness.fd, &inside_index, 1, 0);
}

char *kiln__liveness_folder(const kiln__store *store, kiln__path folder) {
  return file_of(store, folder, ".d");
}

static void set_key(kiln__store *store, size_t place, kiln__digest key) {
  kiln__liveness *self = &store->liveness;
  memcpy(self->keys.at + place, &key, sizeof key);
  if (!is_present(store)) return;
  if (place < self->written && !write_keys(self, place, sizeof key)) self->written = place;
  catch_up(self);
}

size_t kiln__pin(kiln__store *store, kiln__digest key) {
  kiln__liveness *self = &store->liveness;
  size_t place = self->keys.size;
  if (self->vacant.size) {
    self->vacant.size -= sizeof place;
    memcpy(&place, self->vacant.at + self->vacant.size, sizeof place);
  } else {
    kiln__append(&self->keys, &key, sizeof key);
  }
  if (place >= self->keys.size) return SIZE_MAX;
  set_key(store, place, key);
  return place;
}

size_t kiln__pin_soon(kiln__store *store, kiln__digest key) {
  kiln__liveness *self = &store->liveness;
  size_t place = self->keys.size;
  if (self->vacant.size) return kiln__pin(store, key);
  kiln__append(&self->keys, &key, sizeof key);
  return place < self->keys.size ? place : SIZE_MAX;
}

void kiln__unpin(kiln__store *store, size_t hold) {
  if (hold >= store->liveness.keys.size) return;
  set_key(store, hold, (kiln__digest){0});
  kiln__append(&store->liveness.vacant, &hold, sizeof hold);
}

static int open_presence(const char *path) {
  return open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
}

static bool add_keys(kiln__map *keys, const kiln__buffer *list, size_t start) {
  for (size_t at = start; at + sizeof(kiln__digest) <= list->size; at += sizeof(kiln__digest))
    if (!kiln__map_add(keys, (kiln__bytes){list->at + at, sizeof(kiln__digest)}, 0)) return false;
  return true;
}

static bool add_holds(void *keys, const char *path, const char *name) {
  kiln__buffer file = {0};
  if (!kiln__is_liveness_name(name, "")) return true;
  int fd = open_presence(path);
  if (fd < 0) return errno == ENOENT || errno == EACCES; /* gone, or not yet given its mode */
  bool ok = (is_dead(fd) || kiln__read_all(fd, &file)) && add_keys(keys, &file, MARK_SIZE);
  kiln__buffer_free(&file);
  close(fd);
  return ok;
}

/* On a full disk, this process's own file may be behind. */
bool kiln__pinned_keys(const kiln__store *store, kiln__map *keys) {
  kiln__path live;
  return add_keys(keys, &store->liveness.keys, 0) &&
         kiln__each_in(kiln__join(live, store->root, "live"), add_holds, keys);
}

/* A scratch folder is made after its owner's file, so one without is nobody's. */
static void sweep_scratch(const char *path) {
  kiln__path owner;
  kiln__format(owner, "%.*s", (int)(strrchr(path, '.') - path), path);
  if (access(owner, F_OK) != 0 && errno == ENOENT) kiln__remove_tree(path);
}

static bool sweep_one(void *store, const char *path, const char *name) {
  char inside_index = 0;
  if (kiln__is_liveness_name(name, ".d")) sweep_scratch(path);
  if (!kiln__is_liveness_name(name, "")) return true;
  int fd = open_presence(path);
  if (fd < 0) return true;
  if (is_dead(fd)) {
    if (read(fd, &inside_index, 1) == 1 && inside_index) kiln__store_repair(store);
    unlink(path); /* Its scratch folder is the next name. */
  }
  close(fd);
  return true;
}

void kiln__liveness_sweep(kiln__store *store) {
  kiln__path live;
  kiln__each_in(kiln__join(live, store->root, "live"), sweep_one, store);
}
