#include "store/layout.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

enum { DIGITS = sizeof(kiln__hex) - 1 };

static bool begins_with_digest(const char *name) {
  return strspn(name, "0123456789abcdef") == DIGITS;
}

bool kiln__is_object_name(const char *name, kiln__entry_id *id) {
  return begins_with_digest(name) && name[DIGITS] == '-' &&
         kiln__is_liveness_name(name + DIGITS + 1, "") && kiln__from_hex(name, &id->key) &&
         kiln__from_hex(name + DIGITS + 1, &id->variant);
}

bool kiln__is_liveness_name(const char *name, const char *suffix) {
  return begins_with_digest(name) && kiln__equal(name + DIGITS, suffix);
}

static bool has_boot_link(const kiln__store *store) {
  kiln__path link, target;
  return kiln__read_link(kiln__join(link, store->root, "boot"), target) &&
         kiln__starts(target, "boot-");
}

static bool seek_object(void *is_found, const char *path, const char *name) {
  kiln__entry_id id;
  (void)path;
  *(bool *)is_found = kiln__is_object_name(name, &id);
  return !*(bool *)is_found;
}

static bool has_objects(const kiln__store *store) {
  kiln__path objects;
  bool is_found = false;
  kiln__each_in(kiln__join(objects, store->root, "objects"), seek_object, &is_found);
  return is_found;
}

/* The roster and the slots are tables of 64-bit numbers. The first is zero, or a clock's reading.
 */
static bool is_table(const char *path, const struct stat *info) {
  uint64_t first = 0;
  int fd = S_ISREG(info->st_mode) ? open(path, O_RDONLY | O_CLOEXEC) : -1;
  if (fd < 0) return false;
  bool is_read = read(fd, &first, sizeof first) >= 0;
  close(fd);
  return is_read && info->st_size % sizeof first == 0 && first >> 56 == 0;
}

/* A process's file has a mark of one byte, and after that whole keys. */
static bool is_presence(void *context, const char *path, const char *name) {
  struct stat info;
  (void)context;
  if (lstat(path, &info) != 0) return errno == ENOENT;
  if (S_ISDIR(info.st_mode)) return kiln__is_liveness_name(name, ".d");
  return kiln__is_liveness_name(name, "") &&
         (info.st_size == 1 || info.st_size % sizeof(kiln__digest) == 0);
}

static bool refuse(void *context, const char *path, const char *name) {
  (void)context, (void)path, (void)name;
  return false;
}

/* Whatever is logged has a digest for its name, or lies in a folder that does. */
static bool is_log(void *context, const char *path, const char *name) {
  struct stat info;
  return begins_with_digest(name) ||
         (lstat(path, &info) == 0 && S_ISDIR(info.st_mode) && kiln__each_in(path, is_log, context));
}

/* Whether a name in a root that has no proof of being a store's can be left where it is. */
static bool is_out_of_the_way(void *context, const char *path, const char *name) {
  struct stat info;
  if (lstat(path, &info) != 0) return errno == ENOENT;
  if (kiln__equal(name, "objects")) return kiln__each_in(path, refuse, context);
  if (kiln__equal(name, "live")) return kiln__each_in(path, is_presence, context);
  if (kiln__equal(name, "logs")) return is_log(context, path, name);
  if (kiln__equal(name, "index")) return S_ISREG(info.st_mode) && info.st_size == 0;
  if (kiln__equal(name, "roster") || kiln__equal(name, "slots") || kiln__equal(name, "far-slots"))
    return is_table(path, &info);
  return !kiln__equal(name, "boot");
}

static bool is_store(const kiln__store *store) {
  return has_boot_link(store) || kiln__index_is_kilns(store) || has_objects(store);
}

/* What is found in the way may be the work of another process that has only just moved in. */
bool kiln__may_move_in(const kiln__store *store) {
  struct stat info;
  return is_store(store) || lstat(store->root, &info) != 0 ||
         kiln__each_in(store->root, is_out_of_the_way, NULL) || is_store(store);
}
