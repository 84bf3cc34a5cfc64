#include "inputs/snapshot.h"

#include "store/memo.h"

#include <errno.h>

static const char *openable(const char *path) {
  return path[0] ? path : "/";
}

kiln__kind kiln__kind_of(const char *path, struct stat *info) {
  if (lstat(openable(path), info) != 0)
    return errno == ENOENT || errno == ENOTDIR ? KILN__ABSENT : KILN__DENIED;
  if (S_ISREG(info->st_mode)) return KILN__FILE;
  if (S_ISDIR(info->st_mode)) return KILN__FOLDER;
  return S_ISLNK(info->st_mode) ? KILN__LINK : KILN__SPECIAL;
}

kiln__look *kiln__look_at(kiln__snapshot *snapshot, kiln__bytes path) {
  kiln__look *look = kiln__map_add(&snapshot->looks, path, sizeof *look);
  if (!look || look->kind) return look;
  look->kind = kiln__kind_of(kiln__map_key(look).at, &look->info);
  if (look->kind != KILN__ABSENT && look->kind != KILN__DENIED) {
    look->stamp = kiln__stamp(&look->info);
    look->settled = kiln__is_settled(&look->info);
  }
  return look;
}

static bool read_value(kiln__store *store, kiln__look *look) {
  const char *path = openable(kiln__map_key(look).at);
  if (look->kind == KILN__FILE) return kiln__memo_digest(store, path, &look->info, &look->value);
  if (look->kind == KILN__FOLDER) return kiln__hash_names(path, &look->value);
  return look->kind == KILN__LINK && kiln__hash_tree(path, &look->value);
}

kiln__digest kiln__value_of(kiln__snapshot *snapshot, kiln__look *look) {
  /* What cannot be read is known by its stamp alone. */
  if (!look->valued && !read_value(snapshot->store, look))
    look->value = kiln__hash((kiln__bytes){(const char *)&look->stamp, sizeof look->stamp});
  look->valued = true;
  return look->value;
}

void kiln__snapshot_clear(kiln__snapshot *snapshot) {
  kiln__map_free(&snapshot->looks);
  kiln__map_free(&snapshot->verdicts);
  snapshot->is_partial = false;
}
