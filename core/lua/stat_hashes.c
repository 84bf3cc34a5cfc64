/* Gives Lua a file's stat hash, so that it can cache the file's digest where there is no store. */
#include "deps/mappings.h"
#include "lua/bind.h"

/* Such a hash never leaves the process, so any name will do for the boot. */
static kiln__store no_store = {.boot = "this"};

static int stat_hash_of(lua_State *L) {
  kiln__snapshot now = {.store = &no_store};
  kiln__bytes path = kiln__check_bytes(L, 1);
  kiln__stat_entry *file = kiln__stat(&now, path);
  uint64_t stat_hash = file && file->kind == KILN__FILE ? kiln__stat_hash(file) : 0;
  bool will_read = lua_toboolean(L, 2);
  if (stat_hash && will_read && kiln__expose_writes(file->mount, path.at)) stat_hash = 0;
  kiln__snapshot_clear(&now);
  if (stat_hash) kiln__push_bytes(L, (kiln__bytes){(const char *)&stat_hash, sizeof stat_hash});
  return stat_hash != 0;
}

void kiln__bind_stat_hashes(lua_State *L) {
  lua_pushcfunction(L, stat_hash_of);
  lua_setfield(L, -2, "stat_hash");
}
