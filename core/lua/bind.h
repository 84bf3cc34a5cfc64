/* The Lua binding exposes the C core to the Lua runtime as one table, `kiln.base.core`. Each file
 * in this folder adds one group of functions to that table. This header declares those groups, and
 * the helpers with which they check arguments and push results. lua/kiln/base/core.lua documents
 * the functions as Lua sees them. */
#pragma once

#include "deps/snapshot.h"
#include "kiln.h"
#include "store/entry.h"

#include <lauxlib.h>
#include <lua.h>

/* Pushes the table of the core's functions. */
KILN_API int luaopen_kiln_core(lua_State *L);

/* Each of these adds its file's functions to the table on top of the stack. */
void kiln__bind_system(lua_State *L);
void kiln__bind_cpu(lua_State *L);
void kiln__bind_codec(lua_State *L);
void kiln__bind_texts(lua_State *L);
void kiln__bind_stat_hashes(lua_State *L);
void kiln__bind_store(lua_State *L);
void kiln__bind_client(lua_State *L);
void kiln__bind_poller(lua_State *L);
void kiln__bind_worker(lua_State *L);
void kiln__bind_loader(lua_State *L);
void kiln__bind_memfd(lua_State *L);
void kiln__bind_modules(lua_State *L);
void kiln__bind_trial(lua_State *L);

/* The store's methods are defined in several files. */
extern const luaL_Reg kiln__ENTRY_METHODS[], kiln__ARCHIVE_METHODS[], kiln__LOG_METHODS[];
extern const luaL_Reg kiln__ADOPTION_METHODS[];
/* These return the store that is the first argument, and its view of the file system. */
kiln__store *kiln__check_store(lua_State *L);
kiln__snapshot *kiln__check_snapshot(lua_State *L);
kiln__store *kiln__check_store_at(lua_State *L, int index);

/* Adds methods to a class, and first creates the class if it is new. */
void kiln__define_class(lua_State *L, const char *name, const luaL_Reg *methods);
/* Pushes a zeroed object of a class, and returns its address. */
void *kiln__new_object(lua_State *L, const char *name, size_t size);

/* These raise a Lua error unless the argument at `index` is a string, or a 16-byte digest. */
kiln__bytes kiln__check_bytes(lua_State *L, int index);
kiln__digest kiln__check_digest(lua_State *L, int index);
void kiln__push_bytes(lua_State *L, kiln__bytes bytes);
/* Pushes a buffer's content and frees the buffer. Raises an error if it ran out of memory. */
void kiln__push_buffer(lua_State *L, kiln__buffer *buffer);
/* Pushes each item of a message. The function at the bottom of the stack revives its extensions, as
 * the second argument of `decode_message` does. */
void kiln__push_message(lua_State *L, kiln__bytes message);
/* Pushes true, or else nil, errno's text and errno. Returns the number of values pushed. */
int kiln__push_result(lua_State *L, bool ok);

/* Returns a table's field, or NULL if it is not a string. The table keeps the string alive. */
const char *kiln__string_field(lua_State *L, int table, const char *name, size_t *size);
/* These set a field of the table on top of the stack. */
void kiln__set_bytes(lua_State *L, const char *field, kiln__bytes value);
void kiln__set_number(lua_State *L, const char *field, double value);
