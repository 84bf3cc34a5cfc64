/* The store's methods for moving entries between machines. */
#include "deps/lookup.h"
#include "lua/bind.h"
#include "store/archive.h"
#include "store/evict.h"
#include "store/room.h"

#include <errno.h>

static int pack(lua_State *L) {
  kiln__buffer archive = {0};
  bool ok = kiln__pack_archive(kiln__check_store(L), kiln__check_bytes(L, 2), &archive);
  kiln__push_buffer(L, &archive);
  return ok;
}

static int unpack(lua_State *L) {
  kiln__store *store = kiln__check_store(L);
  bool ok = false;
  unsigned round = 0;
  do ok = kiln__unpack_archive(store, kiln__check_bytes(L, 3), kiln__check_digest(L, 2));
  while (!ok && kiln__make_room(store, errno, &round));
  bool is_malformed = !ok && errno == EBADMSG;
  lua_pushboolean(L, ok);
  lua_pushboolean(L, is_malformed);
  return 2;
}

static int export_manifests(lua_State *L) {
  kiln__entry entry;
  kiln__buffer manifests = {0};
  bool ok = kiln__entry_read(kiln__check_bytes(L, 2), &entry);
  while (ok && kiln__more(&entry.inputs))
    ok = kiln__export_manifest(kiln__check_store(L), kiln__take_digest(&entry.inputs), &manifests);
  kiln__push_buffer(L, &manifests);
  return ok;
}

static int admit_manifest(lua_State *L) {
  kiln__snapshot *snapshot = kiln__check_snapshot(L);
  lua_pushboolean(L,
                  kiln__admit_manifest(snapshot, luaL_checkstring(L, 3), kiln__check_bytes(L, 2)));
  return 1;
}

static int keep_within(lua_State *L) {
  kiln__store *store = kiln__check_store(L);
  kiln__keep_within(
      store, (kiln__bounds){(uint64_t)luaL_checknumber(L, 2), (uint64_t)luaL_checknumber(L, 3)});
  return 0;
}

const luaL_Reg kiln__ARCHIVE_METHODS[] = {
    {"pack", pack},
    {"unpack", unpack},
    {"export_manifests", export_manifests},
    {"admit_manifest", admit_manifest},
    {"keep_within", keep_within},
    {NULL, NULL},
};
