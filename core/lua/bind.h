/* What the files of the Lua binding share. lua/kiln/base/core.lua documents what they export. */
#pragma once

#include "deps/snapshot.h"
#include "kiln.h"
#include "store/entry.h"

#include <lauxlib.h>
#include <lua.h>

/* Pushes the table of the core's services. */
KILN_API int luaopen_kiln_core(lua_State *L);

/* Each adds its functions to the table on top of the stack. */
void kiln__bind_system(lua_State *L);
void kiln__bind_cpu(lua_State *L);
void kiln__bind_codec(lua_State *L);
void kiln__bind_stat_hashes(lua_State *L);
void kiln__bind_store(lua_State *L);
void kiln__bind_client(lua_State *L);
void kiln__bind_loader(lua_State *L);
void kiln__bind_memfd(lua_State *L);
void kiln__bind_modules(lua_State *L);
void kiln__bind_trial(lua_State *L);

extern const luaL_Reg kiln__ENTRY_METHODS[], kiln__ARCHIVE_METHODS[], kiln__LOG_METHODS[];
/* The store whose method was called. */
kiln__store *kiln__check_store(lua_State *L);
kiln__snapshot *kiln__check_snapshot(lua_State *L);

/* Adds methods to a class, making it if it is new. */
void kiln__define_class(lua_State *L, const char *name, const luaL_Reg *methods);
/* Pushes a zeroed object of a class. */
void *kiln__new_object(lua_State *L, const char *name, size_t size);

kiln__bytes kiln__check_bytes(lua_State *L, int index);
kiln__digest kiln__check_digest(lua_State *L, int index);
void kiln__push_bytes(lua_State *L, kiln__bytes bytes);
/* Pushes a buffer's content, and frees it. */
void kiln__push_buffer(lua_State *L, kiln__buffer *buffer);
/* Returns true, or nil, errno's text and errno. */
int kiln__push_result(lua_State *L, bool ok);

/* These set a field of the table on top of the stack. */
void kiln__set_bytes(lua_State *L, const char *field, kiln__bytes value);
void kiln__set_number(lua_State *L, const char *field, double value);
