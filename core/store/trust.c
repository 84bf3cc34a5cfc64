/* Checks the owner and mode of the store's folder, of the cache folder, and of each folder above
 * them. */
#include "store/trust.h"

#include "base/files.h"

#include <sys/statvfs.h>
#include <unistd.h>

/* Root gets no exception here, because any user could make a folder for root and share it with a
 * group of their own. */
static bool is_our_group(gid_t group) {
  return group == getegid() || group_member(group);
}

static bool is_open_to_others(const struct stat *info) {
  return (info->st_mode & S_IWOTH) || ((info->st_mode & S_IWGRP) && !is_our_group(info->st_gid));
}

static bool is_on_read_only_mount(const char *path) {
  struct statvfs mount;
  return statvfs(path, &mount) == 0 && (mount.f_flag & ST_RDONLY);
}

/* Another user's folder is trusted if it is shared with one of our groups. Any folder on a
 * read-only mount is trusted. */
static bool is_ours(const char *path) {
  struct stat info;
  if (lstat(path, &info) != 0) return true;
  bool shared = (info.st_mode & S_IWGRP) && is_our_group(info.st_gid);
  bool owned = info.st_uid == geteuid() || info.st_uid == 0;
  return ((owned || shared) && !is_open_to_others(&info)) || is_on_read_only_mount(path);
}

/* Whether other users cannot rename what is in a folder. In a sticky folder, such as /tmp, they
 * cannot even though they may write there. */
static bool protects_its_children(const char *path) {
  struct stat info;
  return stat(path, &info) != 0 || !(info.st_mode & S_IWOTH) || (info.st_mode & S_ISVTX) ||
         is_on_read_only_mount(path);
}

bool kiln__is_trusted(const char *root) {
  kiln__path path;
  kiln__format(path, "%s", root);
  for (int depth = 0; path[0]; depth++) {
    bool is_cache = depth < 2; /* The path is v1, or the cache folder that holds v1. */
    bool is_safe = is_cache ? is_ours(path) : protects_its_children(path);
    if (!is_safe) return false;
    path[kiln__parent(path).size] = '\0';
  }
  return true;
}
