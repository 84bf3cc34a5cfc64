/* Loaded libraries, as Lua objects. */
#include "loader/needed.h"
#include "loader/openmp.h"
#include "loader/outdated.h"
#include "loader/shadowed.h"
#include "lua/bind.h"

#include <dlfcn.h>

static const char HANDLE[] = "kiln.Handle";

static kiln__library *check_open(lua_State *L) {
  kiln__library *library = luaL_checkudata(L, 1, HANDLE);
  luaL_argcheck(L, library->handle, 1, "the library is closed");
  return library;
}

static int refuse(lua_State *L, const char *reason, const char *subject) {
  lua_pushnil(L);
  lua_pushstring(L, reason);
  lua_pushstring(L, subject);
  return 3;
}

static const char *find_problem(const kiln__library *library, bool is_kernel, kiln__path subject) {
  if (kiln__find_outdated(library, subject)) return "outdated";
  if (!is_kernel) return NULL;
  if (kiln__find_shared_static(library, subject)) return "shared";
  return !kiln__stands_alone(library) && kiln__find_shadowed(library, subject) ? "shadowed" : NULL;
}

static int open_library(lua_State *L) {
  const char *path = luaL_checkstring(L, 1);
  bool may_have_changed = lua_toboolean(L, 2);
  kiln__path text;
  kiln__library *library = kiln__new_object(L, HANDLE, sizeof *library);
  bool is_open = (may_have_changed ? kiln__library_open : kiln__open_current)(library, path, text);
  if (!is_open) return refuse(L, "unloadable", text);
  bool is_old = may_have_changed && kiln__is_outdated(library, path);
  lua_pushboolean(L, kiln__stands_alone(library));
  const char *problem = is_old ? "outdated" : find_problem(library, !may_have_changed, text);
  if (!problem) return 2;
  kiln__library_close(library);
  return refuse(L, problem, is_old ? path : text);
}

static int close_library(lua_State *L) {
  kiln__library_close(luaL_checkudata(L, 1, HANDLE));
  return 0;
}

static int symbol(lua_State *L) {
  void *address = kiln__own_symbol(check_open(L), luaL_checkstring(L, 2));
  if (address) lua_pushlightuserdata(L, address);
  return address != NULL;
}

static int reaches(lua_State *L) {
  lua_pushboolean(L, kiln__reaches_symbol(check_open(L), luaL_checkstring(L, 2)));
  return 1;
}

static int mentions(lua_State *L) {
  lua_pushboolean(L, kiln__mentions_symbol(check_open(L), luaL_checkstring(L, 2)));
  return 1;
}

static int pin(lua_State *L) {
  kiln__retain_definer(check_open(L), luaL_checkstring(L, 2));
  return 0;
}

static int adopt_openmp(lua_State *L) {
  lua_pushboolean(L, kiln__adopt_openmp(check_open(L)));
  return 1;
}

static int is_library_loaded(lua_State *L) {
  void *handle = dlopen(luaL_checkstring(L, 1), RTLD_LAZY | RTLD_NOLOAD);
  lua_pushboolean(L, handle != NULL);
  if (handle) dlclose(handle);
  return 1;
}

static int replace_needed(lua_State *L) {
  kiln__bytes file = kiln__check_bytes(L, 1);
  const char *from = luaL_checkstring(L, 2);
  const char *to = luaL_checkstring(L, 3);
  char *copy = memcpy(lua_newuserdata(L, file.size), file.at, file.size);
  if (!kiln__replace_needed(copy, file.size, from, to)) return 0;
  lua_pushlstring(L, copy, file.size);
  return 1;
}

void kiln__bind_loader(lua_State *L) {
  static const luaL_Reg METHODS[] = {
      {"symbol", symbol},
      {"reaches", reaches},
      {"mentions", mentions},
      {"pin", pin},
      {"adopt_openmp", adopt_openmp},
      {"close", close_library},
      {"__gc", close_library},
      {NULL, NULL},
  };
  kiln__define_class(L, HANDLE, METHODS);
  lua_pushcfunction(L, open_library);
  lua_setfield(L, -2, "open_library");
  lua_pushcfunction(L, is_library_loaded);
  lua_setfield(L, -2, "is_library_loaded");
  lua_pushcfunction(L, replace_needed);
  lua_setfield(L, -2, "replace_needed");
}
