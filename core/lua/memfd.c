/* Read-only files in memory, for content that must have a path but need not be on a disk. Each is a
 * memfd that is sealed against change, and that a Lua object owns. */
#include "lua/bind.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

static const char MEMFD[] = "kiln.Memfd";

enum { CLOSED = -1, ALL_SEALS = F_SEAL_SEAL | F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_WRITE };

static void close_descriptor(int *descriptor) {
  int saved_errno = errno;
  if (*descriptor != CLOSED) close(*descriptor);
  *descriptor = CLOSED;
  errno = saved_errno;
}

static int sealed_memfd(lua_State *L) {
  const char *name = luaL_checkstring(L, 1);
  kiln__bytes content = kiln__check_bytes(L, 2);
  int *descriptor = kiln__new_object(L, MEMFD, sizeof *descriptor);
  *descriptor = kiln__lift(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (*descriptor == CLOSED) return kiln__push_result(L, false);
  if (kiln__write_all(*descriptor, content) && fcntl(*descriptor, F_ADD_SEALS, ALL_SEALS) == 0)
    return 1;
  close_descriptor(descriptor);
  return kiln__push_result(L, false);
}

static int get_descriptor(lua_State *L) {
  const int *descriptor = luaL_checkudata(L, 1, MEMFD);
  luaL_argcheck(L, *descriptor != CLOSED, 1, "the memfd is closed");
  lua_pushinteger(L, *descriptor);
  return 1;
}

static int close_memfd(lua_State *L) {
  close_descriptor(luaL_checkudata(L, 1, MEMFD));
  return 0;
}

void kiln__bind_memfd(lua_State *L) {
  static const luaL_Reg METHODS[] = {
      {"descriptor", get_descriptor},
      {"close", close_memfd},
      {"__gc", close_memfd},
      {NULL, NULL},
  };
  kiln__define_class(L, MEMFD, METHODS);
  lua_pushcfunction(L, sealed_memfd);
  lua_setfield(L, -2, "sealed_memfd");
}
