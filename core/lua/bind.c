/* Helpers that move values between C and the Lua stack. See bind.h. */
#include "lua/bind.h"

void kiln__define_class(lua_State *L, const char *name, const luaL_Reg *methods) {
  luaL_newmetatable(L, name);
  luaL_setfuncs(L, methods, 0);
  lua_pushvalue(L, -1);
  lua_setfield(L, -2, "__index");
  lua_pop(L, 1);
}

void *kiln__new_object(lua_State *L, const char *name, size_t size) {
  void *object = memset(lua_newuserdata(L, size), 0, size);
  luaL_setmetatable(L, name);
  return object;
}

kiln__bytes kiln__check_bytes(lua_State *L, int index) {
  kiln__bytes bytes;
  bytes.at = luaL_checklstring(L, index, &bytes.size);
  return bytes;
}

kiln__digest kiln__check_digest(lua_State *L, int index) {
  kiln__digest digest;
  kiln__bytes bytes = kiln__check_bytes(L, index);
  luaL_argcheck(L, bytes.size == sizeof digest, index, "a digest is 16 bytes");
  memcpy(&digest, bytes.at, sizeof digest);
  return digest;
}

void kiln__push_bytes(lua_State *L, kiln__bytes bytes) {
  lua_pushlstring(L, bytes.at, bytes.size);
}

void kiln__push_buffer(lua_State *L, kiln__buffer *buffer) {
  bool failed = buffer->failed;
  if (!failed) kiln__push_bytes(L, kiln__view(buffer));
  kiln__buffer_free(buffer);
  if (failed) luaL_error(L, "not enough memory");
}

int kiln__push_result(lua_State *L, bool ok) {
  return luaL_fileresult(L, ok, NULL);
}

void kiln__set_bytes(lua_State *L, const char *field, kiln__bytes value) {
  kiln__push_bytes(L, value);
  lua_setfield(L, -2, field);
}

void kiln__set_number(lua_State *L, const char *field, double value) {
  lua_pushnumber(L, value);
  lua_setfield(L, -2, field);
}

const char *kiln__string_field(lua_State *L, int table, const char *name, size_t *size) {
  lua_getfield(L, table, name);
  const char *text = lua_type(L, -1) == LUA_TSTRING ? lua_tolstring(L, -1, size) : NULL;
  lua_pop(L, 1);
  return text;
}
