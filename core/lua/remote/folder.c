/* File operations for a remote cache in a shared folder (lua/kiln/remote/stores/file.lua). Several
 * machines and users write there at once, so each file must appear whole, and must get the folder's
 * permissions rather than those of the writer's umask. */
#include "lua/remote/remote.h"
#include "store/trust.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

static int is_trusted(lua_State *L) {
  lua_pushboolean(L, kiln__is_trusted(luaL_checkstring(L, 1)));
  return 1;
}

static int make_private_folder(lua_State *L) {
  kiln__path inside;
  kiln__make_parents(kiln__join(inside, luaL_checkstring(L, 1), ""), 0700);
  return 0;
}

/* Makes a folder and its parents, each with the permissions and group of the folder above it.
 * `info` receives the status of the nearest folder that existed. */
static bool make_folder(const char *folder, struct stat *info) {
  kiln__path parent;
  if (stat(folder, info) == 0) return true;
  kiln__format(parent, "%.*s", (int)kiln__parent(folder).size, folder);
  if (errno != ENOENT || !make_folder(parent, info)) return false;
  mode_t mode = (info->st_mode & 02775) | (info->st_mode & S_IWGRP ? S_ISGID : 0);
  bool inherits_group = info->st_mode & S_ISGID || info->st_gid == getegid();
  mode_t mask = umask(0); /* Another user's node may use the folder before the chmod. */
  bool is_made = mkdir(folder, inherits_group ? mode : mode & ~(mode_t)S_IWGRP) == 0;
  umask(mask);
  if (!is_made) return errno == EEXIST;
  if (chown(folder, (uid_t)-1, info->st_gid) != 0) mode &= ~(mode_t)S_IWGRP;
  return chmod(folder, mode) == 0;
}

/* An exclusive write uses link, which fails if the name is taken and is atomic even on NFS. */
static bool install_draft(const char *draft, const char *path, bool is_exclusive) {
  if (!is_exclusive) return rename(draft, path) == 0;
  return link(draft, path) == 0 || errno == EEXIST;
}

/* Writes a file whole or not at all. The group may write to the file if it may write to the folder,
 * because marking a file as used takes that permission. */
static int write_atomically(lua_State *L) {
  const char *path = luaL_checkstring(L, 1);
  kiln__bytes bytes = kiln__check_bytes(L, 2);
  bool is_exclusive = lua_toboolean(L, 3);
  kiln__path folder, draft;
  kiln__hex name;
  struct stat info;
  kiln__format(folder, "%.*s", (int)kiln__parent(path).size, path);
  kiln__format(draft, "%s/draft-%s", folder, kiln__to_hex(name, kiln__unique()));
  bool ok = make_folder(folder, &info) && kiln__write_file(draft, bytes) &&
            chmod(draft, info.st_mode & 0664) == 0 && install_draft(draft, path, is_exclusive);
  int results = kiln__push_result(L, ok);
  unlink(draft);
  return results;
}

static int stat_file(lua_State *L) {
  struct stat info;
  if (lstat(luaL_checkstring(L, 1), &info) != 0 || !S_ISREG(info.st_mode)) return 0;
  lua_pushnumber(L, (double)info.st_size);
  lua_pushnumber(L, (double)info.st_mtime);
  return 2;
}

static int touch(lua_State *L) {
  utimensat(AT_FDCWD, luaL_checkstring(L, 1), NULL, 0);
  return 0;
}

const luaL_Reg kiln__FOLDER_FUNCTIONS[] = {
    {"is_trusted", is_trusted},
    {"make_private_folder", make_private_folder},
    {"write_atomically", write_atomically},
    {"stat_file", stat_file},
    {"touch", touch},
    {NULL, NULL},
};
