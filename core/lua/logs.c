/* Binds store/log.h to Lua, as methods of the store. Logs keep autotuning results. */
#include "base/clock.h"
#include "lua/bind.h"
#include "store/log.h"

/* The kind and the name of a log are the two arguments after the store. */
static kiln__log check_log(lua_State *L) {
  return (kiln__log){luaL_checkstring(L, 2), luaL_checkstring(L, 3)};
}

static int append(lua_State *L) {
  kiln__bytes text = kiln__check_bytes(L, 4);
  double timeout = luaL_optnumber(L, 5, 0);
  return kiln__push_result(L, kiln__log_append(kiln__check_store(L), check_log(L), text, timeout));
}

static int replace(lua_State *L) {
  kiln__bytes old = kiln__check_bytes(L, 4);
  kiln__bytes text = kiln__check_bytes(L, 5);
  return kiln__push_result(L, kiln__log_replace(kiln__check_store(L), check_log(L), old, text));
}

static int carry_over(lua_State *L) {
  kiln__log_carry_over(kiln__check_store(L));
  return 0;
}

static bool add_log(void *list, const char *path, const char *name) {
  struct stat info;
  if (stat(path, &info) != 0) return true;
  kiln__put_text(list, name);
  kiln__put_number(list, (double)info.st_size);
  kiln__put_number(list, (double)kiln__nanoseconds(info.st_mtim) / 1e9);
  return true;
}

/* Lists the name, size and modification time of each log of a kind. */
static int survey(lua_State *L) {
  kiln__path folder;
  kiln__buffer list = {0};
  kiln__format(folder, "%s/logs/%s", kiln__check_store(L)->root, luaL_checkstring(L, 2));
  kiln__each_in(folder, add_log, &list);
  kiln__push_buffer(L, &list);
  return 1;
}

const luaL_Reg kiln__LOG_METHODS[] = {
    {"append", append},
    {"replace_log", replace},
    {"settle_logs", carry_over},
    {"survey_logs", survey},
    {NULL, NULL},
};
