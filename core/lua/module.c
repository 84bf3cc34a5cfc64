/* The entry point of the core's Lua module, which collects each file's functions in one table. */
#include "lua/bind.h"

int luaopen_kiln_core(lua_State *L) {
  lua_newtable(L);
  kiln__set_bytes(L, "version", kiln__text(KILN_VERSION));
  kiln__bind_system(L);
  kiln__bind_cpu(L);
  kiln__bind_codec(L);
  kiln__bind_texts(L);
  kiln__bind_stat_hashes(L);
  kiln__bind_store(L);
  kiln__bind_client(L);
  kiln__bind_poller(L);
  kiln__bind_worker(L);
  kiln__bind_loader(L);
  kiln__bind_memfd(L);
  kiln__bind_modules(L);
  kiln__bind_trial(L);
  return 1;
}
