/* Loads kiln's Lua modules from the one file of bytecode that core/dist/pack.lua writes. Mapping
 * one file spares each process from opening and parsing some fifty sources.
 *
 *   pack  = index "\n" bytecode...
 *   index = (" " NAME "=" START "," SIZE)...     in decimal; START counts from after the newline
 *
 * The index is text so that finding a module is one search, with nothing to decode beforehand. */
#include "lua/bind.h"

#include <stdlib.h>
#include <sys/mman.h>

static const char PACK[] = "kiln.Pack";

typedef struct {
  kiln__bytes file;
  size_t index_size;
} pack;

static int load_module(lua_State *L) {
  const pack *self = luaL_checkudata(L, 1, PACK);
  const char *name = luaL_checkstring(L, 2);
  const char *label = lua_pushfstring(L, " %s=", name);
  char *numbers = memmem(self->file.at, self->index_size, label, strlen(label));
  if (!numbers) return 0;
  size_t start = self->index_size + strtoul(numbers + strlen(label), &numbers, 10);
  size_t size = strtoul(numbers + 1, NULL, 10);
  if (start > self->file.size || size > self->file.size - start) return 0;
  return luaL_loadbuffer(L, self->file.at + start, size, name) == 0;
}

static int close_pack(lua_State *L) {
  pack *self = luaL_checkudata(L, 1, PACK);
  if (self->file.size) munmap((void *)self->file.at, self->file.size);
  *self = (pack){kiln__text(""), 0};
  return 0;
}

/* A pack that cannot be read is empty, and Lua then loads the modules from their sources. */
static int open_pack(lua_State *L) {
  const char *path = luaL_checkstring(L, 1);
  pack *self = kiln__new_object(L, PACK, sizeof *self);
  self->file = kiln__map_file(path, 0);
  const char *line_end = memchr(self->file.at, '\n', self->file.size);
  self->index_size = line_end ? (size_t)(line_end + 1 - self->file.at) : 0;
  return 1;
}

void kiln__bind_modules(lua_State *L) {
  static const luaL_Reg METHODS[] = {{"load", load_module}, {"__gc", close_pack}, {NULL, NULL}};
  kiln__define_class(L, PACK, METHODS);
  lua_pushcfunction(L, open_pack);
  lua_setfield(L, -2, "open_pack");
}
