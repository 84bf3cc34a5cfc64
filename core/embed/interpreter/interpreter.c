/* lib/kiln/interpreter.so gives each engine a LuaJIT state of its own, and passes the engine's
 * messages to the module kiln.front.embed.
 *
 * The state is a guest in its process, so two functions of its `os` library are not Lua's standard
 * ones. os.exit raises an error. os.getenv reads the environment in which the host asked for the
 * running work, because the host may be changing the process's environment on another thread. */
#include "embed/interpreter.h"
#include "base/environment.h"
#include "base/files.h"
#include "embed/interpreter/results.h"
#include "kiln.h"
#include "lua/bind.h"

#include <lualib.h>
#include <stdlib.h>

/* This chunk loads kiln, and returns the two functions of `attach`. It removes the working folder
 * from the search paths, so that a host never runs a module that happens to lie there. */
static const char START[] = "local prefix, core, link = ...\n"
                            "package.preload['kiln.native'] = core\n"
                            "package.path = prefix .. '/share/lua/5.1/?.lua;' .. package.path\n"
                            "for _, field in ipairs { 'path', 'cpath' } do\n"
                            "  package[field] = package[field]:gsub('%f[^;%z]%./[^;]*;', '')\n"
                            "end\n"
                            "require 'kiln.base.loader'\n"
                            "return require('kiln.front.embed').attach(link)\n";

/* This is a key in the registry. */
static const char VARIABLES[] = "kiln.variables";

typedef struct {
  lua_State *L;
  kiln__path prefix;
  const kiln__upcalls *upcalls;
  kiln_engine *engine;
  int handler; /* The registry's reference to the function that handles a message, or LUA_NOREF. */
  const kiln__message *message;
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

static state *state_of(lua_State *L) {
  return lua_touserdata(L, lua_upvalueindex(1));
}

/* Reads an ending from the stack, where its bytes follow the number of its form. */
static kiln__ending to_ending(lua_State *L, int form) {
  kiln__ending ending = {.form = (unsigned)lua_tointeger(L, form)};
  ending.bytes.at = lua_tolstring(L, form + 1, &ending.bytes.size);
  return ending;
}

/* The next four functions are among those of a kiln.HostLink, which lua/kiln/front/embed/link.lua
 * describes. A message may hold a large source, so it is decoded where it lies, and then freed. */
static int receive(lua_State *L) {
  const state *self = state_of(L);
  const kiln__message *message = self->message;
  lua_settop(L, 1);
  lua_pushstring(L, message->verb);
  if (message->id) lua_pushnumber(L, message->id);
  if (message->job) lua_pushlightuserdata(L, message->job);
  if (message->arguments) {
    kiln__push_message(L, kiln__view(message->arguments));
    self->upcalls->free_buffer(message->arguments);
  }
  return lua_gettop(L) - 1;
}

static int finish(lua_State *L) {
  luaL_checktype(L, 1, LUA_TLIGHTUSERDATA);
  luaL_checktype(L, 3, LUA_TSTRING);
  state_of(L)->upcalls->finish(lua_touserdata(L, 1), to_ending(L, 2));
  return 0;
}

static int call_back(lua_State *L) {
  state *self = state_of(L);
  kiln__push_bytes(L, self->upcalls->call_back(self->engine, kiln__check_bytes(L, 1)));
  return 1;
}

static int on_fork_locks(lua_State *L) {
  state_of(L)->upcalls->on_fork_locks();
  return 0;
}

static void push_link(lua_State *L, state *self) {
  static const luaL_Reg FUNCTIONS[] = {
      {"receive", receive},
      {"finish", finish},
      {"call_back", call_back},
      {"on_fork_locks", on_fork_locks},
      {"encode", kiln__encode_result},
      {NULL, NULL},
  };
  lua_newtable(L);
  lua_pushlightuserdata(L, self);
  luaL_setfuncs(L, FUNCTIONS, 1);
}

/* This runs with the first message, in a protected call, so that any failure reaches the host. */
static int start(lua_State *L) {
  state *self = lua_touserdata(L, 1);
  open_libraries(L);
  if (luaL_loadbuffer(L, START, sizeof START - 1, "=kiln")) lua_error(L);
  lua_pushstring(L, self->prefix);
  lua_pushcfunction(L, luaopen_kiln_core);
  push_link(L, self);
  lua_call(L, 3, 2);
  lua_setfield(L, LUA_REGISTRYINDEX, VARIABLES);
  self->handler = luaL_ref(L, LUA_REGISTRYINDEX);
  return 0;
}

static void *open_state(const char *prefix, const kiln__upcalls *upcalls, kiln_engine *engine) {
  state *self = malloc(sizeof *self);
  lua_State *L = self ? luaL_newstate() : NULL;
  if (!L) {
    free(self);
    return NULL;
  }
  *self = (state){.L = L, .upcalls = upcalls, .engine = engine, .handler = LUA_NOREF};
  kiln__format(self->prefix, "%s", prefix);
  return self;
}

/* The reply stays on the stack until the next message, so that it is not collected. */
static bool handle_message(state *self) {
  lua_settop(self->L, 0);
  if (self->handler == LUA_NOREF && lua_cpcall(self->L, start, self) != 0) return false;
  lua_rawgeti(self->L, LUA_REGISTRYINDEX, self->handler);
  return lua_pcall(self->L, 0, 2, 0) == 0;
}

static bool call(void *opaque, char **environment, const kiln__message *message,
                 kiln__ending *reply) {
  state *self = opaque;
  char **outer = kiln__use_environment(environment);
  self->message = message;
  bool ok = handle_message(self);
  if (ok)
    *reply = to_ending(self->L, 1);
  else if (lua_type(self->L, -1) == LUA_TSTRING)
    reply->bytes = kiln__text(lua_tostring(self->L, -1));
  else
    reply->bytes = kiln__text("Lua failed");
  kiln__use_environment(outer);
  return ok;
}

static void close_state(void *opaque) {
  state *self = opaque;
  lua_close(self->L);
  free(self);
}

KILN_API const kiln__interpreter kiln_interpreter = {open_state, call, close_state};
