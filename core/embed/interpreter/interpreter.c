/* lib/kiln/interpreter.so gives each engine a LuaJIT state of its own, and passes the engine's
 * messages to the module kiln.front.embed.
 *
 * The state is a guest in its process, so two functions of its `os` library are not Lua's standard
 * ones. os.exit raises an error. os.getenv reads the environment in which the host asked for the
 * running work, because the host may be changing the process's environment on another thread. */
#include "embed/interpreter.h"
#include "base/environment.h"
#include "base/files.h"
#include "kiln.h"
#include "lua/bind.h"

#include <lualib.h>
#include <stdlib.h>

/* This chunk loads kiln, and returns the two functions of `attach`. It removes the working folder
 * from the search paths, so that a host never runs a module that happens to lie there. */
static const char START[] = "local prefix, core, upcall = ...\n"
                            "package.preload['kiln.native'] = core\n"
                            "package.path = prefix .. '/share/lua/5.1/?.lua;' .. package.path\n"
                            "for _, field in ipairs { 'path', 'cpath' } do\n"
                            "  package[field] = package[field]:gsub('%f[^;%z]%./[^;]*;', '')\n"
                            "end\n"
                            "require 'kiln.base.loader'\n"
                            "return require('kiln.front.embed').attach(upcall)\n";

/* These are keys in the registry. The last reply is kept there so that it is not collected. */
static const char HANDLER[] = "kiln.handler", VARIABLES[] = "kiln.variables";
static const char REPLY[] = "kiln.reply";

typedef struct {
  lua_State *L;
  kiln__path prefix;
  kiln__upcall *upcall;
  void *host;
  bool is_started;
  kiln__bytes message, reply;
} state;

static int guest_exit(lua_State *L) {
  return luaL_error(L, "a script may not end its host");
}

/* Asks Lua, which knows what work is running. While kiln is still loading there is no work, and the
 * variable comes from the engine's copy of the environment. */
static int guest_getenv(lua_State *L) {
  lua_settop(L, 1);
  lua_getfield(L, LUA_REGISTRYINDEX, VARIABLES);
  if (lua_isfunction(L, -1)) {
    lua_insert(L, 1);
    lua_call(L, 1, 1);
    return 1;
  }
  const char *prefix = lua_pushfstring(L, "%s=", luaL_checkstring(L, 1));
  char **variable = kiln__environment();
  while (*variable && !kiln__starts(*variable, prefix)) variable++;
  lua_pushstring(L, *variable ? *variable + strlen(prefix) : NULL);
  return 1;
}

static void open_libraries(lua_State *L) {
  static const luaL_Reg GUEST_OS[] = {{"exit", guest_exit}, {"getenv", guest_getenv}, {NULL, NULL}};
  luaL_openlibs(L);
  luaL_register(L, LUA_OSLIBNAME, GUEST_OS);
  lua_pop(L, 1);
}

static int call_host(lua_State *L) {
  state *self = lua_touserdata(L, lua_upvalueindex(1));
  kiln__push_bytes(L, self->upcall(self->host, kiln__check_bytes(L, 1)));
  return 1;
}

/* This runs with the first message, in a protected call, so that any failure reaches the host. */
static void start(lua_State *L, state *self) {
  open_libraries(L);
  if (luaL_loadbuffer(L, START, sizeof START - 1, "=kiln")) lua_error(L);
  lua_pushstring(L, self->prefix);
  lua_pushcfunction(L, luaopen_kiln_core);
  lua_pushlightuserdata(L, self);
  lua_pushcclosure(L, call_host, 1);
  lua_call(L, 3, 2);
  lua_setfield(L, LUA_REGISTRYINDEX, VARIABLES);
  lua_setfield(L, LUA_REGISTRYINDEX, HANDLER);
  self->is_started = true;
}

static int handle_message(lua_State *L) {
  state *self = lua_touserdata(L, 1);
  if (!self->is_started) start(L, self);
  lua_getfield(L, LUA_REGISTRYINDEX, HANDLER);
  kiln__push_bytes(L, self->message);
  lua_call(L, 1, 1);
  self->reply = kiln__check_bytes(L, -1);
  lua_setfield(L, LUA_REGISTRYINDEX, REPLY);
  return 0;
}

static void *open_state(const char *prefix, kiln__upcall *upcall, void *host) {
  state *self = malloc(sizeof *self);
  lua_State *L = self ? luaL_newstate() : NULL;
  if (!L) {
    free(self);
    return NULL;
  }
  *self = (state){.L = L, .upcall = upcall, .host = host};
  kiln__format(self->prefix, "%s", prefix);
  return self;
}

static bool call(void *opaque, char **environment, kiln__bytes message, kiln__bytes *reply) {
  state *self = opaque;
  char **outer = kiln__use_environment(environment);
  self->message = message;
  lua_settop(self->L, 0);
  bool ok = lua_cpcall(self->L, handle_message, self) == 0;
  if (ok)
    *reply = self->reply;
  else if (lua_type(self->L, -1) == LUA_TSTRING)
    *reply = kiln__text(lua_tostring(self->L, -1));
  else
    *reply = kiln__text("Lua failed");
  kiln__use_environment(outer);
  return ok;
}

static void close_state(void *opaque) {
  state *self = opaque;
  lua_close(self->L);
  free(self);
}

KILN_API const kiln__interpreter kiln_interpreter = {open_state, call, close_state};
