/* Binds core/loader to Lua. A loaded library is a kiln.Handle, which unloads the library when it is
 * closed or collected. lua/kiln/base/core.lua documents each function. */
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

static int push_problem(lua_State *L, const char *problem, const char *subject) {
  lua_pushnil(L);
  lua_pushstring(L, problem);
  lua_pushstring(L, subject);
  return 3;
}

/* Names what is wrong with a library that has been loaded, or returns NULL. `subject` receives the
 * details. Only kernels, which kiln linked itself, are checked for misbound symbols. */
static const char *find_problem(const kiln__library *library, bool is_kernel, kiln__path subject) {
  if (kiln__find_outdated(library, subject)) return "outdated";
  if (!is_kernel) return NULL;
  if (kiln__find_shared_static(library, subject)) return "shared";
  if (!kiln__needs_no_library(library) && kiln__find_shadowed(library, subject)) return "shadowed";
  return NULL;
}

/* A library whose file cannot have changed is one in the store, and so a kernel. */
static int open_library(lua_State *L) {
  const char *path = luaL_checkstring(L, 1);
  bool may_have_changed = lua_toboolean(L, 2);
  kiln__path details;
  kiln__library *library = kiln__new_object(L, HANDLE, sizeof *library);
  bool is_open = may_have_changed ? kiln__library_open(library, path, details)
                                  : kiln__open_current(library, path, details);
  if (!is_open) return push_problem(L, "unloadable", details);
  if (may_have_changed && kiln__is_outdated(library, path)) {
    kiln__library_close(library);
    return push_problem(L, "outdated", path);
  }
  const char *problem = find_problem(library, !may_have_changed, details);
  if (problem) {
    kiln__library_close(library);
    return push_problem(L, problem, details);
  }
  lua_pushboolean(L, kiln__needs_no_library(library));
  return 2;
}

static int close_library(lua_State *L) {
  kiln__library_close(luaL_checkudata(L, 1, HANDLE));
  return 0;
}

static int symbol(lua_State *L) {
  void *address = kiln__own_symbol(check_open(L), luaL_checkstring(L, 2));
  if (!address) return 0;
  lua_pushlightuserdata(L, address);
  return 1;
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

/* Lua's strings are immutable, so the ELF file is edited in a copy. */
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
  static const luaL_Reg FUNCTIONS[] = {
      {"open_library", open_library},
      {"is_library_loaded", is_library_loaded},
      {"replace_needed", replace_needed},
      {NULL, NULL},
  };
  kiln__define_class(L, HANDLE, METHODS);
  luaL_setfuncs(L, FUNCTIONS, 0);
}
