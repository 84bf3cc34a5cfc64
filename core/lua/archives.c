/* The Lua methods by which remote caches and bundles move a store's entries between machines. An
 * entry travels as a result archive (store/archive.h), and its manifests travel beside it. */
#include "deps/adoption.h"
#include "deps/lookup.h"
#include "lua/bind.h"
#include "store/archive.h"
#include "store/evict.h"
#include "store/room.h"

#include <errno.h>

/* store:pack(record) returns an entry's result archive, or nothing on failure. */
static int pack(lua_State *L) {
  kiln__buffer archive = {0};
  bool ok = kiln__pack_archive(kiln__check_store(L), kiln__check_bytes(L, 2), &archive);
  kiln__push_buffer(L, &archive);
  return ok;
}

/* store:unpack(key, archive) stores an entry, and evicts others if the disk is full. It returns
 * whether that worked, and whether the archive was malformed. */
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

/* store:export_manifests(record) returns an entry's encoded manifests, or nothing on failure. */
static int export_manifests(lua_State *L) {
  kiln__entry entry;
  kiln__buffer manifests = {0};
  bool ok = kiln__entry_read(kiln__check_bytes(L, 2), &entry);
  while (ok && kiln__more(&entry.inputs)) {
    kiln__digest id = kiln__take_digest(&entry.inputs);
    ok = kiln__export_manifest(kiln__check_store(L), id, &manifests);
  }
  kiln__push_buffer(L, &manifests);
  return ok;
}

/* store:admit_manifest(manifest, search_path, [checkout]) stores another machine's manifest if it
 * is valid on this one, or would be in that checkout, and returns whether it was. */
static int admit_manifest(lua_State *L) {
  kiln__snapshot *snapshot = kiln__check_snapshot(L);
  kiln__bytes manifest = kiln__check_bytes(L, 2);
  const char *search_path = luaL_checkstring(L, 3);
  const char *checkout = luaL_optstring(L, 4, NULL);
  lua_pushboolean(L, checkout ? kiln__admit_for_adoption(snapshot, search_path, manifest, checkout)
                              : kiln__admit_manifest(snapshot, search_path, manifest));
  return 1;
}

/* store:keep_within(max_size, max_entries) evicts entries if the store is over either bound. */
static int keep_within(lua_State *L) {
  kiln__store *store = kiln__check_store(L);
  uint64_t max_size = (uint64_t)luaL_checknumber(L, 2);
  uint64_t max_entries = (uint64_t)luaL_checknumber(L, 3);
  kiln__keep_within(store, (kiln__bounds){max_size, max_entries});
  return 0;
}

/* store:allow_entries_per_key(count) replaces the usual limit, for this process. */
static int allow_entries_per_key(lua_State *L) {
  kiln__check_store(L)->entries_per_key = (size_t)luaL_checkinteger(L, 2);
  return 0;
}

const luaL_Reg kiln__ARCHIVE_METHODS[] = {
    {"pack", pack},
    {"unpack", unpack},
    {"export_manifests", export_manifests},
    {"admit_manifest", admit_manifest},
    {"keep_within", keep_within},
    {"allow_entries_per_key", allow_entries_per_key},
    {NULL, NULL},
};
