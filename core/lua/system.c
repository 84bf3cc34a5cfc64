/* Gives Lua the system calls that its own library lacks: clocks, details of the process, a few
 * file operations, and aligned memory. lua/kiln/base/core.lua documents each function. */
#include "base/clock.h"
#include "base/environment.h"
#include "base/network.h"
#include "lua/bind.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/seccomp.h>
#include <lualib.h>
#include <poll.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <unistd.h>

static const char BLOCK[] = "kiln.Block";

/* Pushes the result of a call that returns a path, or NULL with errno set. */
static int push_path(lua_State *L, const char *path) {
  if (!path) return kiln__push_result(L, false);
  lua_pushstring(L, path);
  return 1;
}

static int now(lua_State *L) {
  lua_pushnumber(L, kiln__now());
  return 1;
}

/* The coarse clock is the one that file times are taken from. */
static int wall_time(lua_State *L) {
  lua_pushnumber(L, (double)kiln__clock(CLOCK_REALTIME_COARSE) / 1e9);
  return 1;
}

static int sleep_for(lua_State *L) {
  kiln__sleep(luaL_checknumber(L, 1));
  return 0;
}

/* Takes a list of descriptors and a number of seconds. A signal ends the wait too. */
static int wait_readable(lua_State *L) {
  luaL_checktype(L, 1, LUA_TTABLE);
  double seconds = luaL_checknumber(L, 2);
  size_t count = lua_objlen(L, 1);
  struct pollfd *descriptors = lua_newuserdata(L, count * sizeof *descriptors);
  for (size_t i = 0; i < count; i++) {
    lua_rawgeti(L, 1, (int)i + 1);
    descriptors[i] = (struct pollfd){.fd = (int)lua_tointeger(L, -1), .events = POLLIN};
    lua_pop(L, 1);
  }
  struct timespec timeout = {.tv_sec = (time_t)seconds};
  timeout.tv_nsec = (long)((seconds - (double)timeout.tv_sec) * 1e9);
  ppoll(descriptors, count, &timeout, NULL);
  return 0;
}

/* LuaJIT has coroutine.isyieldable, but a host may replace that library with one that lacks it. */
static int can_yield(lua_State *L) {
  lua_pushboolean(L, lua_isyieldable(L));
  return 1;
}

static int user(lua_State *L) {
  lua_pushnumber(L, geteuid());
  return 1;
}

static int process_id(lua_State *L) {
  lua_pushnumber(L, getpid());
  return 1;
}

static int make_parents(lua_State *L) {
  return kiln__push_result(L, kiln__make_parents(luaL_checkstring(L, 1), 0777));
}

/* Any old file is removed first, because someone else may already have it open. */
static int make_private_file(lua_State *L) {
  const char *path = luaL_checkstring(L, 1);
  unlink(path);
  int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  return kiln__push_result(L, fd >= 0 && close(fd) == 0);
}

static int make_executable(lua_State *L) {
  return kiln__push_result(L, chmod(luaL_checkstring(L, 1), 0755) == 0);
}

/* LuaJIT's file handles begin with their FILE pointer, as those of Lua 5.1 do. */
static int try_lock(lua_State *L) {
  FILE *file = *(FILE **)luaL_checkudata(L, 1, LUA_FILEHANDLE);
  lua_pushboolean(L, file && flock(fileno(file), LOCK_EX | LOCK_NB) == 0);
  return 1;
}

static int descriptor_limit(lua_State *L) {
  lua_pushnumber(L, (double)sysconf(_SC_OPEN_MAX));
  return 1;
}

/* Counts the cores that the process may run on. */
static int cores(lua_State *L) {
  cpu_set_t allowed;
  bool known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  lua_pushinteger(L, known ? CPU_COUNT(&allowed) : sysconf(_SC_NPROCESSORS_ONLN));
  return 1;
}

static int is_terminal(lua_State *L) {
  lua_pushboolean(L, isatty(luaL_checkint(L, 1)));
  return 1;
}

static int cwd(lua_State *L) {
  kiln__path path;
  return push_path(L, getcwd(path, sizeof path));
}

/* Whether `text` is the current environment, with a NUL after each variable. */
static bool is_environment(kiln__bytes text) {
  const char *at = text.at;
  const char *end = text.at + text.size;
  for (char **each = kiln__environment(); *each; each++) {
    if (at >= end || !kiln__equal(*each, at)) return false;
    at += strlen(*each) + 1;
  }
  return at == end;
}

/* Every request asks for the environment, and it seldom changes. So the last result is kept in an
 * upvalue, which spares building and interning a long string each time. */
static int environment(lua_State *L) {
  if (!is_environment(kiln__check_bytes(L, lua_upvalueindex(1)))) {
    kiln__buffer text = {0};
    for (char **each = kiln__environment(); *each; each++)
      kiln__append(&text, *each, strlen(*each) + 1);
    kiln__push_buffer(L, &text);
    lua_replace(L, lua_upvalueindex(1));
  }
  lua_pushvalue(L, lua_upvalueindex(1));
  return 1;
}

static int real_path(lua_State *L) {
  kiln__path path;
  return push_path(L, realpath(luaL_checkstring(L, 1), path));
}

static int temporary_folder(lua_State *L) {
  kiln__path path;
  return push_path(L, mkdtemp(kiln__format(path, "%sXXXXXX", luaL_checkstring(L, 1))));
}

static int kind(lua_State *L) {
  const char *path = luaL_checkstring(L, 1);
  struct stat info;
  if (stat(path, &info) != 0) return kiln__push_result(L, false);
  bool has_execute_bit = info.st_mode & (S_IXUSR | S_IXGRP | S_IXOTH);
  if (!S_ISREG(info.st_mode))
    lua_pushstring(L, S_ISDIR(info.st_mode) ? "folder" : "special");
  else
    lua_pushstring(L, has_execute_bit && access(path, X_OK) == 0 ? "program" : "file");
  return 1;
}

static int is_on_network(lua_State *L) {
  lua_pushboolean(L, kiln__is_on_network(luaL_checkstring(L, 1)));
  return 1;
}

static bool add_name(void *names, const char *path, const char *name) {
  (void)path;
  kiln__put_text(names, name);
  return true;
}

static int list(lua_State *L) {
  kiln__buffer names = {0};
  if (!kiln__each_in(luaL_checkstring(L, 1), add_name, &names)) return kiln__push_result(L, false);
  kiln__push_buffer(L, &names);
  return 1;
}

static int copy(lua_State *L) {
  const char *from = luaL_checkstring(L, 1);
  const char *to = luaL_checkstring(L, 2);
  return kiln__push_result(L, kiln__make_parents(to, 0777) && kiln__copy_tree(from, to));
}

static int remove_tree(lua_State *L) {
  return kiln__push_result(L, kiln__remove_tree(luaL_checkstring(L, 1)));
}

/* LuaJIT's own allocator will not do for a tensor, as it limits an object to 2 GB. calloc leaves a
 * large block's pages untouched until they are used. */
static int allocate(lua_State *L) {
  double size = luaL_checknumber(L, 1);
  size_t alignment = (size_t)luaL_checkinteger(L, 2);
  luaL_argcheck(L, alignment > 0, 2, "the alignment must be positive");
  char **block = kiln__new_object(L, BLOCK, sizeof *block);
  if (size >= 0 && size < (double)PTRDIFF_MAX) *block = calloc(1, (size_t)size + alignment);
  if (!*block) return 0;
  size_t padding = (alignment - (uintptr_t)*block % alignment) % alignment;
  lua_pushlightuserdata(L, *block + padding);
  return 2;
}

static int free_block(lua_State *L) {
  char **block = luaL_checkudata(L, 1, BLOCK);
  free(*block);
  *block = NULL;
  return 0;
}

/* Each call gets arguments that can do nothing, and for which Linux gives a known error. */
static int refusal(lua_State *L) {
  static const char *const NAMES[] = {"ptrace", "seccomp", "process_vm_readv", "pidfd_open", NULL};
  static const struct {
    long number, first_argument;
    int error;
  } CALLS[] = {
      {SYS_ptrace, PTRACE_PEEKDATA, ESRCH},
      {SYS_seccomp, SECCOMP_SET_MODE_FILTER, EFAULT},
      {SYS_process_vm_readv, 0, ESRCH},
      {SYS_pidfd_open, 0, EINVAL},
  };
  int i = luaL_checkoption(L, 1, NULL, NAMES);
  long result = syscall(CALLS[i].number, CALLS[i].first_argument, 0L, 0L, 0L, 0L, 0L);
  lua_pushstring(L, result < 0 && errno != CALLS[i].error ? strerror(errno) : NULL);
  return 1;
}

void kiln__bind_system(lua_State *L) {
  static const luaL_Reg BLOCK_METHODS[] = {{"__gc", free_block}, {NULL, NULL}};
  static const luaL_Reg FUNCTIONS[] = {
      {"now", now},
      {"time", wall_time},
      {"sleep", sleep_for},
      {"wait_readable", wait_readable},
      {"can_yield", can_yield},
      {"user", user},
      {"pid", process_id},
      {"make_parents", make_parents},
      {"make_private_file", make_private_file},
      {"make_executable", make_executable},
      {"try_lock", try_lock},
      {"descriptor_limit", descriptor_limit},
      {"cores", cores},
      {"is_terminal", is_terminal},
      {"cwd", cwd},
      {"real_path", real_path},
      {"temporary_folder", temporary_folder},
      {"kind", kind},
      {"is_on_network", is_on_network},
      {"list", list},
      {"copy", copy},
      {"remove", remove_tree},
      {"allocate", allocate},
      {"refusal", refusal},
      {NULL, NULL},
  };
  kiln__define_class(L, BLOCK, BLOCK_METHODS);
  luaL_setfuncs(L, FUNCTIONS, 0);
  lua_pushliteral(L, "");
  lua_pushcclosure(L, environment, 1);
  lua_setfield(L, -2, "environment");
}
