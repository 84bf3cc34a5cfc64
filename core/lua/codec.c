/* Lua values to and from the wire encoding, and digests. */
#include "lua/bind.h"

#include <iconv.h>

enum { DEPTH_MAX = 64, ITEMS_MAX = 1 << 24 };

static bool encode_items(lua_State *L, kiln__buffer *out, int depth);

/* Encodes the value on top of the stack. Raises no error, which would leak the buffer. */
static bool encode_value(lua_State *L, kiln__buffer *out, int depth) {
  switch (lua_type(L, -1)) {
  case LUA_TSTRING:
    kiln__put_bytes(out, kiln__check_bytes(L, -1));
    return true;
  case LUA_TNUMBER:
    kiln__put_number(out, lua_tonumber(L, -1));
    return true;
  case LUA_TTABLE: {
    size_t list = kiln__open_list(out);
    bool ok = depth < DEPTH_MAX && encode_items(L, out, depth + 1);
    kiln__close_list(out, list);
    return ok;
  }
  default:
    return false;
  }
}

static bool encode_items(lua_State *L, kiln__buffer *out, int depth) {
  bool ok = true;
  for (int i = 1, count = (int)lua_objlen(L, -1); ok && i <= count; i++) {
    lua_rawgeti(L, -1, i);
    ok = encode_value(L, out, depth);
    lua_pop(L, 1);
  }
  return ok;
}

static int refuse(lua_State *L, kiln__buffer *out, int argument) {
  kiln__buffer_free(out);
  return luaL_argerror(L, argument, "only strings, numbers and lists of them can be encoded");
}

static int encode(lua_State *L) {
  kiln__buffer out = {0};
  luaL_checktype(L, 1, LUA_TTABLE);
  luaL_checkstack(L, DEPTH_MAX + 2, NULL);
  lua_settop(L, 1);
  if (!encode_items(L, &out, 0)) return refuse(L, &out, 1);
  kiln__push_buffer(L, &out);
  return 1;
}

static int digest_of(lua_State *L) {
  kiln__buffer out = {0};
  luaL_checkstack(L, DEPTH_MAX + 2, NULL);
  for (int i = 1, count = lua_gettop(L); i <= count; i++, lua_pop(L, 1)) {
    lua_pushvalue(L, i);
    if (!encode_value(L, &out, 0)) return refuse(L, &out, i);
  }
  kiln__digest digest = kiln__hash(kiln__view(&out));
  bool failed = out.failed;
  kiln__buffer_free(&out);
  if (failed) return luaL_error(L, "not enough memory");
  kiln__push_bytes(L, kiln__raw(&digest));
  return 1;
}

static void decode_items(lua_State *L, kiln__reader in, int depth) {
  luaL_checkstack(L, 2, NULL);
  lua_newtable(L);
  for (int i = 1; kiln__more(&in); i++) {
    kiln__type type = kiln__peek(&in);
    if (type == KILN__NOTHING || depth > DEPTH_MAX) luaL_argerror(L, 1, "malformed encoding");
    if (type == KILN__TEXT) kiln__push_bytes(L, kiln__take_bytes(&in));
    if (type == KILN__NUMBER) lua_pushnumber(L, kiln__take_number(&in));
    if (type == KILN__LIST) decode_items(L, kiln__take_list(&in), depth + 1);
    lua_rawseti(L, -2, i);
  }
}

static int decode(lua_State *L) {
  decode_items(L, kiln__read(kiln__check_bytes(L, 1)), 0);
  return 1;
}

typedef struct {
  int count;
  bool all_words;
} flattening;

/* Where flatten keeps its results on the stack. */
enum { FLAT_LIST = 2, STRAY_KEY };

/* Unlike the length operator, this sees past a nil. A key that is no index is noted. */
static int last_index(lua_State *L) {
  lua_Number last = 0;
  for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
    lua_Number index = lua_type(L, -2) == LUA_TNUMBER ? lua_tonumber(L, -2) : 0;
    luaL_argcheck(L, index <= ITEMS_MAX, 1, "a list is too long");
    if (index < 1 || index != (int)index) {
      lua_pushvalue(L, -2);
      lua_replace(L, STRAY_KEY);
    } else if (index > last) {
      last = index;
    }
  }
  return (int)last;
}

static bool is_word(lua_State *L) {
  size_t size;
  const char *text = lua_type(L, -1) == LUA_TSTRING ? lua_tolstring(L, -1, &size) : NULL;
  return text && strlen(text) == size;
}

/* A table with a metatable and only named fields is an object, such as an artifact. */
static bool is_list(lua_State *L) {
  if (!lua_istable(L, -1)) return false;
  if (lua_objlen(L, -1) > 0 || !lua_getmetatable(L, -1)) return true;
  lua_pushnil(L);
  bool is_empty = !lua_next(L, -3);
  lua_pop(L, is_empty ? 1 : 3);
  return is_empty;
}

/* Pops a value into the flat list. */
static void flatten_value(lua_State *L, flattening *flat, int depth) {
  bool nests = is_list(L);
  if (!nests && lua_toboolean(L, -1)) {
    flat->all_words &= is_word(L);
    lua_rawseti(L, FLAT_LIST, ++flat->count);
    return;
  }
  luaL_argcheck(L, depth < DEPTH_MAX, 1, "a list holds itself, or is nested too deeply");
  for (int i = 1, last = nests ? last_index(L) : 0; i <= last; i++) {
    lua_rawgeti(L, -1, i);
    flatten_value(L, flat, depth + 1);
  }
  lua_pop(L, 1);
}

static int flatten(lua_State *L) {
  flattening flat = {0, true};
  lua_settop(L, 1);
  luaL_checkstack(L, DEPTH_MAX + 6, NULL);
  lua_createtable(L, lua_istable(L, 1) ? 2 * (int)lua_objlen(L, 1) : 1, 0);
  lua_pushnil(L);
  lua_pushvalue(L, 1);
  flatten_value(L, &flat, 0);
  lua_pushboolean(L, flat.all_words);
  lua_insert(L, STRAY_KEY);
  return 3;
}

static int hash(lua_State *L) {
  kiln__digest digest = kiln__hash(kiln__check_bytes(L, 1));
  kiln__push_bytes(L, kiln__raw(&digest));
  return 1;
}

static int hex(lua_State *L) {
  kiln__hex text;
  lua_pushstring(L, kiln__to_hex(text, kiln__check_digest(L, 1)));
  return 1;
}

/* iconv stops at each byte that is not UTF-8, and U+FFFD then shows that one was there. */
static int as_utf8(lua_State *L) {
  static const char REPLACEMENT[] = {'\xef', '\xbf', '\xbd'};
  kiln__bytes text = kiln__check_bytes(L, 1);
  size_t capacity = sizeof REPLACEMENT * text.size;
  char *start = lua_newuserdata(L, capacity), *end = start;
  iconv_t filter = iconv_open("UTF-8", "UTF-8");
  if ((intptr_t)filter == -1) return luaL_error(L, "iconv has no UTF-8");
  while (text.size) {
    size_t room = capacity - (size_t)(end - start);
    if (iconv(filter, (char **)&text.at, &text.size, &end, &room) != (size_t)-1) break;
    end = mempcpy(end, REPLACEMENT, sizeof REPLACEMENT);
    text.at++;
    text.size--;
  }
  iconv_close(filter);
  lua_pushlstring(L, start, (size_t)(end - start));
  return 1;
}

void kiln__bind_codec(lua_State *L) {
  static const luaL_Reg FUNCTIONS[] = {
      {"encode", encode}, {"decode", decode},    {"flatten", flatten}, {"hash", hash},
      {"hex", hex},       {"digest", digest_of}, {"as_utf8", as_utf8}, {NULL, NULL},
  };
  luaL_setfuncs(L, FUNCTIONS, 0);
}
