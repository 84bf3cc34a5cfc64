/* The `kiln` command. It is a LuaJIT that finds kiln's modules relative to its own path, so that an
 * installed tree can be moved. It then runs kiln.front.cli, which does the rest. */
#include <lauxlib.h>
#include <limits.h>
#include <lualib.h>
#include <stdio.h>
#include <stdlib.h>

static const char START[] =
    "local program, arguments = ...\n"
    "package.path = program:match '^(.*)/[^/]*/' .. '/share/lua/5.1/?.lua;' .. package.path\n"
    "require 'kiln.base.loader'\n"
    "return require('kiln.front.cli').main(arguments)\n";

typedef struct {
  char **argv;
  int status;
  int rounds; /* how many rounds of finalisers lua_close has begun */
} invocation;

/* LuaJIT collects whenever its heap has doubled, so a small script would spend a tenth of its time
 * collecting a few hundred kilobytes. The first collection waits for a heap of about this size. */
enum { FIRST_COLLECTION_KILOBYTES = 4096 };

static void delay_first_collection(lua_State *L) {
  int percent = 100 * FIRST_COLLECTION_KILOBYTES / lua_gc(L, LUA_GCCOUNT, 0);
  int usual = lua_gc(L, LUA_GCSETPAUSE, percent);
  lua_gc(L, LUA_GCRESTART, -1); /* With -1, LuaJIT sets the next threshold from the pause. */
  lua_gc(L, LUA_GCSETPAUSE, usual);
}

/* Runs under lua_cpcall, so that a Lua error is printed and does not abort the process. */
static int run(lua_State *L) {
  invocation *call = lua_touserdata(L, 1);
  char program[PATH_MAX];
  luaL_openlibs(L);
  delay_first_collection(L);
  if (!realpath("/proc/self/exe", program)) return luaL_error(L, "cannot read /proc/self/exe");
  if (luaL_loadbuffer(L, START, sizeof START - 1, "=kiln")) return lua_error(L);
  lua_pushstring(L, program);
  lua_newtable(L);
  for (int i = 0; call->argv[i]; i++) {
    lua_pushstring(L, call->argv[i]);
    lua_rawseti(L, -2, i);
  }
  lua_call(L, 2, 1);
  call->status = (int)lua_tointeger(L, -1);
  return 0;
}

/* lua_close runs all finalisers, in up to ten rounds, since one may make an object that has
 * another. It then frees each object, which would be a tenth of a short script's time. So a
 * finaliser that renews itself exits the process in the last round. */
enum { FINALISER_ROUNDS = 10 };

static void add_finaliser(lua_State *L, invocation *call);

static int finalise(lua_State *L) {
  invocation *call = *(invocation **)lua_touserdata(L, 1);
  if (++call->rounds == FINALISER_ROUNDS) exit(call->status);
  add_finaliser(L, call);
  return 0;
}

static void add_finaliser(lua_State *L, invocation *call) {
  *(invocation **)lua_newuserdata(L, sizeof(invocation *)) = call;
  lua_newtable(L);
  lua_pushcfunction(L, finalise);
  lua_setfield(L, -2, "__gc");
  lua_setmetatable(L, -2);
  luaL_ref(L, LUA_REGISTRYINDEX);
}

static int exit_when_finalised(lua_State *L) {
  add_finaliser(L, lua_touserdata(L, 1));
  return 0;
}

int main(int argc, char **argv) {
  invocation call = {.argv = argv, .status = EXIT_FAILURE};
  lua_State *L = luaL_newstate();
  (void)argc;
  if (!L) return EXIT_FAILURE;
  if (lua_cpcall(L, run, &call)) fprintf(stderr, "kiln: %s\n", lua_tostring(L, -1));
  lua_cpcall(L, exit_when_finalised, &call);
  lua_close(L);
  return call.status;
}
