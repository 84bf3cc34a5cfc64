/* Stamps for Lua, which remembers digests under them where there is no store. */
#include "deps/mappings.h"
#include "lua/bind.h"

/* Such a stamp never leaves the process, so any name will do for the boot. */
static kiln__store no_store = {.boot = "this"};

static int stamp(lua_State *L) {
  kiln__snapshot now = {.store = &no_store};
  kiln__bytes path = kiln__check_bytes(L, 1);
  kiln__look *look = kiln__look_at(&now, path);
  uint64_t hint = look && look->kind == KILN__FILE ? kiln__hint(look) : 0;
  bool will_read = lua_toboolean(L, 2);
  if (hint && will_read && kiln__expose_writes(look->mount, path.at)) hint = 0;
  kiln__snapshot_clear(&now);
  if (hint) kiln__push_bytes(L, (kiln__bytes){(const char *)&hint, sizeof hint});
  return hint != 0;
}

void kiln__bind_stamps(lua_State *L) {
  lua_pushcfunction(L, stamp);
  lua_setfield(L, -2, "stamp");
}
