/* lib/kiln/interpreter.so: a LuaJIT of the engine's own, which hands each message to kiln.embed. */
#include "embed/interpreter.h"
#include "base/environment.h"
#include "base/files.h"
#include "kiln.h"
#include "lua/bind.h"

#include <lualib.h>
#include <stdlib.h>

static const char START[] = "local prefix, core, upcall = ...\n"
                            "package.preload['kiln.native'] = core\n"
                            "package.path = prefix .. '/share/lua/5.1/?.lua;' .. package.path\n"
                            "for _, field in ipairs { 'path', 'cpath' } do\n"
                            "  package[field] = package[field]:gsub('%f[^;%z]%./[^;]*;', '')\n"
                            "end\n"
                            "require 'kiln.base.loader'\n"
                            "return require('kiln.front.embed').attach(upcall)\n";
static const char HANDLER[] = "kiln.handler", ANSWER[] = "kiln.answer";

typedef struct {
  lua_State *L;
  kiln__path prefix;
  kiln__upcall *upcall;
  void *host;
  bool is_started;
  kiln__bytes message, answer;
} state;

static int call_host(lua_State *L) {
  state *self = lua_touserdata(L, lua_upvalueindex(1));
  kiln__push_bytes(L, self->upcall(self->host, kiln__check_bytes(L, 1)));
  return 1;
}

static void start(lua_State *L, state *self) {
  luaL_openlibs(L);
  if (luaL_loadbuffer(L, START, sizeof START - 1, "=kiln")) lua_error(L);
  lua_pushstring(L, self->prefix);
  lua_pushcfunction(L, luaopen_kiln_core);
  lua_pushlightuserdata(L, self);
  lua_pushcclosure(L, call_host, 1);
  lua_call(L, 3, 1);
  lua_setfield(L, LUA_REGISTRYINDEX, HANDLER);
  self->is_started = true;
}

static int handle(lua_State *L) {
  state *self = lua_touserdata(L, 1);
  if (!self->is_started) start(L, self);
  lua_getfield(L, LUA_REGISTRYINDEX, HANDLER);
  kiln__push_bytes(L, self->message);
  lua_call(L, 1, 1);
  self->answer = kiln__check_bytes(L, -1);
  lua_setfield(L, LUA_REGISTRYINDEX, ANSWER);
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

static bool call(void *opaque, char **environment, kiln__bytes message, kiln__bytes *answer) {
  state *self = opaque;
  char **outer = kiln__use_environment(environment);
  self->message = message;
  lua_settop(self->L, 0);
  bool ok = lua_cpcall(self->L, handle, self) == 0;
  bool has_reason = !ok && lua_type(self->L, -1) == LUA_TSTRING;
  *answer = ok ? self->answer : kiln__text(has_reason ? lua_tostring(self->L, -1) : "Lua failed");
  kiln__use_environment(outer);
  return ok;
}

static void close_state(void *opaque) {
  state *self = opaque;
  lua_close(self->L);
  free(self);
}

KILN_API const kiln__interpreter kiln_interpreter = {open_state, call, close_state};
