/* A host with a Lua or a libuv of its own, which it uses before and after kiln. */
#include "host.h"

#include <unistd.h>

#ifdef WITH_LUA
#include <lauxlib.h>
#include <lualib.h>

static void use_own(void) {
  lua_State *L = luaL_newstate();
  luaL_openlibs(L);
  CHECK(luaL_dostring(L, "return jit and 'LuaJIT' or _VERSION") == 0);
  CHECK(strcmp(lua_tostring(L, -1), WITH_LUA) == 0);
  lua_close(L);
}
#else
#include <uv.h>

static void on_exit_of(uv_process_t *process, int64_t status, int signal) {
  *(int64_t *)process->data = status + signal;
  uv_close((uv_handle_t *)process, NULL);
}

static void use_own(void) {
  int64_t status = -1;
  uv_process_t process = {.data = &status};
  uv_process_options_t options = {
      .file = "sh", .args = (char *[]){"sh", "-c", "exit 7", NULL}, .exit_cb = on_exit_of};
  CHECK(uv_spawn(uv_default_loop(), &process, &options) == 0);
  CHECK(uv_run(uv_default_loop(), UV_RUN_DEFAULT) == 0 && status == 7);
}
#endif

/* Naming `environ` gives the program a copy of its own, which is then the only one that is set. */
SCENARIO(lives_beside_it) {
  use_own();
  CHECK(environ[0] && setenv("FLAVOUR", "mint", 1) == 0);
  kiln_engine *engine = open_engine();
  CHECK(value_of(kiln_submit(engine, constant(1))) == 1);
  use_own();
  const char *script = "local kiln = require 'kiln'\n"
                       "assert(jit and kiln.tensor('u8', { shape = 8 }) and not kiln.explain('c', "
                       "  { source = 'int value(void) { return 1; }' })[1])\n"
                       "return kiln.run({ 'sh', '-c', 'printf $FLAVOUR' }).stdout";
  CHECK(is_text(kiln_result(kiln_run(engine, script, NULL, 0), &error), "mint"));
  kiln_close(engine);
  use_own();
}
