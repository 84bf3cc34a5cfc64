/* Checks names and contents against the forms that store.h lists. */
#include "store/layout.h"

#include "store/index.h"
#include "store/liveness.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

bool kiln__is_object_name(const char *name, kiln__entry_id *id) {
  if (!kiln__starts_with_digest(name) || name[KILN__HEX_DIGITS] != '-') return false;
  const char *variant = name + KILN__HEX_DIGITS + 1;
  return strlen(variant) == KILN__HEX_DIGITS && kiln__from_hex(name, &id->key) &&
         kiln__from_hex(variant, &id->variant);
}

static bool has_boot_link(const char *root) {
  kiln__path link, target;
  return kiln__read_link(kiln__join(link, root, "boot"), target) && kiln__starts(target, "boot-");
}

/* Stops the listing at the first name that is an entry's. */
static bool seek_object(void *is_found, const char *path, const char *name) {
  kiln__entry_id id;
  (void)path;
  *(bool *)is_found = kiln__is_object_name(name, &id);
  return !*(bool *)is_found;
}

static bool has_objects(const char *root) {
  kiln__path objects;
  bool is_found = false;
  kiln__each_in(kiln__join(objects, root, "objects"), seek_object, &is_found);
  return is_found;
}

/* Whether a file could be the presence filter or a slots file. Each is a table of 64-bit numbers
 * whose first is zero or a clock's reading, and so has a top byte of zero. */
static bool is_table(const char *path, const struct stat *info) {
  uint64_t first = 0;
  int fd = S_ISREG(info->st_mode) ? open(path, O_RDONLY | O_CLOEXEC) : -1;
  if (fd < 0) return false;
  bool is_read = read(fd, &first, sizeof first) >= 0;
  close(fd);
  return is_read && info->st_size % sizeof first == 0 && first >> 56 == 0;
}

/* Whether a name in live/ has the form that liveness.h gives. */
static bool is_liveness_file(void *context, const char *path, const char *name) {
  struct stat info;
  (void)context;
  if (lstat(path, &info) != 0) return errno == ENOENT;
  if (S_ISDIR(info.st_mode)) return kiln__is_liveness_name(name, ".d");
  return kiln__is_liveness_name(name, "") &&
         (info.st_size == 1 || info.st_size % sizeof(kiln__digest) == 0);
}

static bool reject_any(void *context, const char *path, const char *name) {
  (void)context, (void)path, (void)name;
  return false;
}

/* Every log has a digest for its name, or lies in a folder that has. */
static bool is_log(void *context, const char *path, const char *name) {
  struct stat info;
  return kiln__starts_with_digest(name) ||
         (lstat(path, &info) == 0 && S_ISDIR(info.st_mode) && kiln__each_in(path, is_log, context));
}

/* Whether a name may stay where it is, in a folder that is not known to be a store. It may if a
 * store does not use the name, or if the file has the form that a store would give it. */
static bool is_out_of_the_way(void *context, const char *path, const char *name) {
  struct stat info;
  if (lstat(path, &info) != 0) return errno == ENOENT;
  if (kiln__equal(name, "objects")) return kiln__each_in(path, reject_any, context);
  if (kiln__equal(name, "live")) return kiln__each_in(path, is_liveness_file, context);
  if (kiln__equal(name, "logs")) return is_log(context, path, name);
  if (kiln__equal(name, "index")) return S_ISREG(info.st_mode) && info.st_size == 0;
  if (kiln__equal(name, "roster") || kiln__equal(name, "slots") || kiln__equal(name, "far-slots"))
    return is_table(path, &info);
  return !kiln__equal(name, "boot");
}

static bool is_store(const char *root) {
  return has_boot_link(root) || kiln__is_kiln_index(root) || has_objects(root);
}

/* The second is_store covers a race: the files that seem to be in the way may belong to another
 * process that has only just made the store. */
bool kiln__may_be_store(const char *root) {
  struct stat info;
  if (is_store(root) || lstat(root, &info) != 0) return true;
  return kiln__each_in(root, is_out_of_the_way, NULL) || is_store(root);
}
