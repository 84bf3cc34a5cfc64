/* Lua values to and from the wire encoding, and digests. */
#include "bind/bind.h"

enum { DEPTH_MAX = 64 };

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

static int encode(lua_State *L) {
  kiln__buffer out = {0};
  luaL_checktype(L, 1, LUA_TTABLE);
  luaL_checkstack(L, DEPTH_MAX + 2, NULL);
  lua_settop(L, 1);
  if (!encode_items(L, &out, 0)) {
    kiln__buffer_free(&out);
    return luaL_argerror(L, 1, "only strings, numbers and lists of them can be encoded");
  }
  kiln__push_buffer(L, &out);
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

void kiln__bind_codec(lua_State *L) {
  static const luaL_Reg FUNCTIONS[] = {
      {"encode", encode}, {"decode", decode}, {"hash", hash}, {"hex", hex}, {NULL, NULL},
  };
  luaL_setfuncs(L, FUNCTIONS, 0);
}
