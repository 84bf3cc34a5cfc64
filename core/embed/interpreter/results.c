/* Walks a Lua value and writes its wire encoding, as results.h describes. */
#include "embed/interpreter/results.h"

#include "lua/bind.h"

#include <math.h>
#include <stdlib.h>

enum { DEPTH_MAX = 30, SLOTS_PER_TABLE = 8 };

/* The arguments of `walk`. */
enum { VALUE = 1, REPLACE, REPLACED_TABLES, OUT };

typedef struct {
  int type;         /* Lua's numbers for booleans, numbers and strings are in the order of keys. */
  int position;     /* Where the key is in the table that keeps it alive. */
  double number;    /* A number, or 0 or 1 for a boolean. */
  kiln__bytes text; /* Empty unless the key is a string. */
} key;

static int compare_keys(const void *left, const void *right) {
  const key *a = left, *b = right;
  if (a->type != b->type) return a->type - b->type;
  if (a->type != LUA_TSTRING) return (a->number > b->number) - (a->number < b->number);
  int order =
      memcmp(a->text.at, b->text.at, a->text.size < b->text.size ? a->text.size : b->text.size);
  return order ? order : (a->text.size > b->text.size) - (a->text.size < b->text.size);
}

/* The functions below act on the value on top of the stack, and leave it there. Those that write
 * return false if the value is too deep, or has a key that is not plain. */
static bool put_value(lua_State *L, kiln__buffer *out, int depth);

/* Counts a table's keys, and says whether they are 1, 2, 3 and so on. */
static int count_keys(lua_State *L, bool *is_list) {
  int count = 0;
  double highest = 0;
  *is_list = true;
  for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
    double index = lua_type(L, -2) == LUA_TNUMBER ? lua_tonumber(L, -2) : 0;
    if (index < 1 || index != floor(index)) *is_list = false;
    if (index > highest) highest = index;
    count++;
  }
  if (highest != count) *is_list = false;
  return count;
}

static bool put_list(lua_State *L, kiln__buffer *out, int count, int depth) {
  for (int i = 1; i <= count; i++) {
    lua_rawgeti(L, -1, i);
    if (!put_value(L, out, depth)) return false;
    lua_pop(L, 1);
  }
  return true;
}

static key read_key(lua_State *L, int position) {
  key read = {.type = lua_type(L, -1), .position = position};
  if (read.type == LUA_TSTRING) read.text = kiln__check_bytes(L, -1);
  if (read.type == LUA_TNUMBER) read.number = lua_tonumber(L, -1);
  if (read.type == LUA_TBOOLEAN) read.number = lua_toboolean(L, -1);
  return read;
}

static bool put_key(kiln__buffer *out, const key *given) {
  if (given->type == LUA_TSTRING)
    kiln__put_bytes(out, given->text);
  else if (given->type == LUA_TNUMBER)
    kiln__put_number(out, given->number);
  else if (given->type == LUA_TBOOLEAN)
    kiln__put_boolean(out, given->number != 0);
  else
    return false;
  return true;
}

static bool put_map(lua_State *L, kiln__buffer *out, int count, int depth) {
  int map = lua_gettop(L);
  key *keys = lua_newuserdata(L, (size_t)count * sizeof *keys);
  lua_createtable(L, count, 0);
  int listed = lua_gettop(L);
  int found = 0;
  for (lua_pushnil(L); found < count && lua_next(L, map); found++) {
    lua_pop(L, 1);
    keys[found] = read_key(L, found + 1);
    lua_pushvalue(L, -1);
    lua_rawseti(L, listed, found + 1);
  }
  qsort(keys, (size_t)found, sizeof *keys, compare_keys);
  for (int i = 0; i < found; i++) {
    lua_settop(L, listed);
    lua_rawgeti(L, listed, keys[i].position);
    lua_rawget(L, map);
    if (!put_key(out, &keys[i]) || !put_value(L, out, depth)) return false;
  }
  lua_settop(L, map);
  return true;
}

static bool put_table(lua_State *L, kiln__buffer *out, int depth) {
  bool is_list;
  if (depth == DEPTH_MAX) return false;
  luaL_checkstack(L, SLOTS_PER_TABLE, NULL);
  int count = count_keys(L, &is_list);
  size_t start = kiln__open_items(out, is_list ? KILN__LIST : KILN__MAP);
  bool ok = is_list ? put_list(L, out, count, depth + 1) : put_map(L, out, count, depth + 1);
  kiln__close_list(out, start);
  return ok;
}

static bool put_plain(lua_State *L, kiln__buffer *out, int depth) {
  int type = lua_type(L, -1);
  if (type == LUA_TTABLE) return put_table(L, out, depth);
  if (type == LUA_TSTRING)
    kiln__put_bytes(out, kiln__check_bytes(L, -1));
  else if (type == LUA_TNUMBER)
    kiln__put_number(out, lua_tonumber(L, -1));
  else if (type == LUA_TBOOLEAN)
    kiln__put_boolean(out, lua_toboolean(L, -1));
  else
    kiln__put_nil(out);
  return true;
}

static bool has_methods(lua_State *L) {
  if (!luaL_getmetafield(L, -1, "__index")) return false;
  lua_pop(L, 1);
  return true;
}

static bool is_among_replaced(lua_State *L) {
  if (lua_isnil(L, REPLACED_TABLES)) return false;
  lua_pushvalue(L, -1);
  lua_rawget(L, REPLACED_TABLES);
  bool is_found = !lua_isnil(L, -1);
  lua_pop(L, 1);
  return is_found;
}

static bool needs_replacing(lua_State *L) {
  int type = lua_type(L, -1);
  if (type == LUA_TNUMBER) return fabs(lua_tonumber(L, -1)) > 0x1p53;
  if (type == LUA_TTABLE) return has_methods(L) || is_among_replaced(L);
  return type != LUA_TSTRING && type != LUA_TBOOLEAN && type != LUA_TNIL;
}

static bool put_value(lua_State *L, kiln__buffer *out, int depth) {
  if (!needs_replacing(L)) return put_plain(L, out, depth);
  lua_pushvalue(L, REPLACE);
  lua_pushvalue(L, -2);
  lua_call(L, 1, 2);
  bool is_encoded = lua_isstring(L, -1);
  if (is_encoded) kiln__append(out, lua_tostring(L, -1), lua_objlen(L, -1));
  lua_pop(L, 1);
  bool ok = is_encoded || put_plain(L, out, depth);
  lua_pop(L, 1);
  return ok;
}

static int walk(lua_State *L) {
  kiln__buffer *out = lua_touserdata(L, OUT);
  lua_pushvalue(L, VALUE);
  if (!put_value(L, out, 0)) return 0;
  kiln__push_buffer(L, out);
  return 1;
}

/* The walk is a protected call, so that an error does not leak the buffer. */
int kiln__encode_result(lua_State *L) {
  kiln__buffer out = {0};
  lua_settop(L, REPLACED_TABLES);
  lua_pushlightuserdata(L, &out);
  lua_pushcfunction(L, walk);
  lua_insert(L, 1);
  int status = lua_pcall(L, OUT, 1, 0);
  kiln__buffer_free(&out);
  return status == 0 ? 1 : lua_error(L);
}
