/* kiln-cc-lua is the half of kiln-cc that has Lua, and main.c hands it whatever is no quick hit. It
 * is a LuaJIT with the core linked in, and kiln.front.cc does the work. If that module declines,
 * fails or crashes, the command is run bare.
 *
 *   kiln-cc-lua TREE COMMAND... */
#include "cli/cc/bare.h"
#include "cli/cc/native.h"
#include "lua/bind.h"

#include <lualib.h>
#include <stdlib.h>

static const char START[] = "local tree, argv = ...\n"
                            "package.path = tree .. '/share/lua/5.1/?.lua;' .. package.path\n"
                            "require 'kiln.base.loader'\n"
                            "require('kiln.front.cc').main(argv)\n";

static char **command;

static _Noreturn void finish(int signal) {
  (void)signal;
  kiln__end_if_done();
  kiln__restore_signal_mask();
  kiln__run_bare(command);
}

static void preload(lua_State *L, const char *name, lua_CFunction open) {
  lua_getglobal(L, "package");
  lua_getfield(L, -1, "preload");
  lua_pushcfunction(L, open);
  lua_setfield(L, -2, name);
  lua_pop(L, 2);
}

/* A hit ends before it has made much garbage, so the collector is stopped until a miss. */
static int run(lua_State *L) {
  const char *tree = lua_touserdata(L, 1);
  lua_gc(L, LUA_GCSTOP, 0);
  luaL_openlibs(L);
  preload(L, "kiln.native", luaopen_kiln_core);
  preload(L, "kiln.native.cc", kiln__open_cc);
  if (luaL_loadbuffer(L, START, sizeof START - 1, "=kiln-cc")) return lua_error(L);
  lua_pushstring(L, tree);
  lua_newtable(L);
  for (int i = 0; command[i]; i++) {
    lua_pushstring(L, command[i]);
    lua_rawseti(L, -2, i + 1);
  }
  lua_call(L, 2, 0);
  return 0;
}

int main(int argc, char **argv) {
  if (argc < 3) return EXIT_FAILURE;
  command = argv + 2;
  kiln__on_crash(finish);
  lua_State *L = luaL_newstate();
  if (!L) finish(0);
  if (lua_cpcall(L, run, argv[1])) fprintf(stderr, "kiln-cc: %s\n", lua_tostring(L, -1));
  lua_close(L);
  finish(0);
}
