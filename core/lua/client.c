/* The connection to a runner (runner/client.h), as a Lua object. lua/kiln/engine/runner.lua builds
 * requests, replies and restarts on top of it. */
#include "runner/client.h"
#include "lua/bind.h"

enum { WORDS_MAX = 7 }; /* in the command that starts a runner */

static const char RUNNER[] = "kiln.Runner";

static kiln__client *check_client(lua_State *L) {
  return luaL_checkudata(L, 1, RUNNER);
}

static int start_runner(lua_State *L) {
  const char *argv[WORDS_MAX + 1] = {luaL_checkstring(L, 1)};
  for (int i = 1; i < lua_gettop(L) && i < WORDS_MAX; i++) argv[i] = luaL_checkstring(L, i + 1);
  kiln__client *client = kiln__new_object(L, RUNNER, sizeof *client);
  return kiln__client_start(client, argv) ? 1 : kiln__push_result(L, false);
}

/* Returns the connection in the parent, and nil and true in the child. */
static int fork_runner(lua_State *L) {
  pid_t pid = kiln__client_fork(kiln__new_object(L, RUNNER, sizeof(kiln__client)));
  if (pid > 0) return 1;
  lua_pushnil(L);
  lua_pushboolean(L, pid == 0);
  return 2;
}

static int detach(lua_State *L) {
  kiln__client_detach(check_client(L));
  return 0;
}

static int stop(lua_State *L) {
  kiln__client_stop(check_client(L));
  return 0;
}

static int send_message(lua_State *L) {
  kiln__client *client = check_client(L);
  kiln__buffer framed = {0};
  kiln__put_bytes(&framed, kiln__check_bytes(L, 2));
  if (framed.failed) {
    kiln__buffer_free(&framed);
    return luaL_error(L, "not enough memory");
  }
  bool is_sent = kiln__client_send(client, kiln__view(&framed));
  kiln__buffer_free(&framed);
  lua_pushboolean(L, is_sent);
  return 1;
}

/* Returns a message or nil, and whether the runner has gone. */
static int receive(lua_State *L) {
  kiln__bytes message;
  kiln__reception got = kiln__client_receive(check_client(L), luaL_checknumber(L, 2), &message);
  if (got == KILN__RECEIVED)
    kiln__push_bytes(L, message);
  else
    lua_pushnil(L);
  lua_pushboolean(L, got == KILN__LOST);
  return 2;
}

static int descriptor(lua_State *L) {
  lua_pushinteger(L, check_client(L)->socket);
  return 1;
}

void kiln__bind_client(lua_State *L) {
  static const luaL_Reg METHODS[] = {
      {"send", send_message}, {"receive", receive}, {"stop", stop}, {"descriptor", descriptor},
      {"detach", detach},     {"__gc", stop},       {NULL, NULL},
  };
  kiln__define_class(L, RUNNER, METHODS);
  lua_pushcfunction(L, start_runner);
  lua_setfield(L, -2, "start_runner");
  lua_pushcfunction(L, fork_runner);
  lua_setfield(L, -2, "fork_runner");
}
