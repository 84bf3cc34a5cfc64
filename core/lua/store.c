/* The store and holds on its keys, as Lua objects. More are in entries.c, crates.c and logs.c. */
#include "base/exit.h"
#include "deps/lookup.h"
#include "deps/vigil.h"
#include "lua/bind.h"
#include "store/evict.h"
#include "store/outputs.h"
#include "store/room.h"

static const char STORE[] = "kiln.Store", HOLD[] = "kiln.Hold";

enum { QUESTION = 3 };

typedef struct {
  kiln__store store;
  kiln__snapshot snapshot;
  kiln__fallback fallback;
} cache;

typedef struct {
  kiln__store *store;
  size_t place;
} hold;

static cache *check_cache(lua_State *L) {
  return luaL_checkudata(L, 1, STORE);
}

kiln__store *kiln__check_store(lua_State *L) {
  return &check_cache(L)->store;
}

kiln__snapshot *kiln__check_snapshot(lua_State *L) {
  return &check_cache(L)->snapshot;
}

static int open_store(lua_State *L) {
  const char *folder = luaL_checkstring(L, 1), *helper = luaL_checkstring(L, 2);
  bool is_traced = lua_toboolean(L, 3);
  cache *self = kiln__new_object(L, STORE, sizeof *self);
  self->snapshot = (kiln__snapshot){.store = &self->store, .traced = is_traced};
  if (!kiln__store_open(&self->store, folder, helper)) return kiln__push_result(L, false);
  kiln__store_recover(&self->store);
  lua_pushstring(L, self->store.root);
  lua_pushboolean(L, self->store.writable);
  return 3;
}

static int close_store(lua_State *L) {
  kiln__snapshot_clear(&check_cache(L)->snapshot);
  kiln__fallback_close(&check_cache(L)->fallback);
  kiln__store_close(kiln__check_store(L));
  return 0;
}

static int set_fallback(lua_State *L) {
  cache *self = check_cache(L);
  kiln__format(self->fallback.folder, "%s", luaL_checkstring(L, 2));
  self->snapshot.digest_cache.fallback = &self->fallback;
  return 0;
}

static int is_private(lua_State *L) {
  lua_pushboolean(L, !(kiln__check_store(L)->mode & S_IWGRP));
  return 1;
}

static int take_hold(lua_State *L) {
  kiln__store *store = kiln__check_store(L);
  kiln__digest key = kiln__check_digest(L, 2);
  bool can_wait = lua_toboolean(L, 3);
  hold *taken = kiln__new_object(L, HOLD, sizeof *taken);
  *taken = (hold){store, can_wait ? kiln__pin_soon(store, key) : kiln__pin(store, key)};
  return 1;
}

/* Stores are kept until the state closes, and are finalised after the holds, which are younger. */
static int release_hold(lua_State *L) {
  hold *self = luaL_checkudata(L, 1, HOLD);
  kiln__unpin(self->store, self->place);
  self->place = SIZE_MAX;
  return 0;
}

static int look_again(lua_State *L) {
  kiln__snapshot_clear(&check_cache(L)->snapshot);
  return 0;
}

static kiln__query check_query(lua_State *L, int index) {
  return (kiln__query){.search_path = luaL_checkstring(L, index),
                       .source = lua_toboolean(L, index + 1) ? KILN__DECLARED : KILN__TRACED};
}

static void push_record(lua_State *L, kiln__bytes record) {
  if (record.size)
    kiln__push_bytes(L, record);
  else
    lua_pushnil(L);
}

static int choose(lua_State *L) {
  kiln__snapshot *snapshot = kiln__check_snapshot(L);
  kiln__buffer room = {0};
  push_record(L, kiln__lookup(snapshot, check_query(L, 3), kiln__check_digest(L, 2), &room));
  kiln__buffer_free(&room);
  return 1;
}

/* Leaves a question's items, which are as `choose` takes them, from 4 on. */
static void get_question(lua_State *L, int number) {
  lua_settop(L, 3);
  for (int item = 1; item <= QUESTION; item++) lua_rawgeti(L, 2, QUESTION * number + item);
}

static int choose_each(lua_State *L) {
  kiln__snapshot *snapshot = kiln__check_snapshot(L);
  kiln__buffer keys = {0}, lists = {0}, room = {0};
  luaL_checktype(L, 2, LUA_TTABLE);
  int count = (int)lua_objlen(L, 2) / QUESTION;
  lua_createtable(L, count, 0);
  for (int i = 0; i < count; i++) {
    get_question(L, i);
    kiln__put_digest(&keys, kiln__check_digest(L, 4));
  }
  kiln__entries_of(snapshot->store, kiln__read(kiln__view(&keys)), &lists);
  kiln__reader in = kiln__read(kiln__view(&lists));
  for (int i = 0; i < count; i++) {
    kiln__bytes records = kiln__take_bytes(&in);
    get_question(L, i);
    push_record(L, records.size ? kiln__choose(snapshot, check_query(L, 5), records)
                                : kiln__lookup(snapshot, check_query(L, 5),
                                               kiln__check_digest(L, 4), &room));
    lua_rawseti(L, 3, i + 1);
  }
  kiln__buffer_free(&keys);
  kiln__buffer_free(&lists);
  kiln__buffer_free(&room);
  lua_settop(L, 3);
  return 1;
}

static int make_vigil(lua_State *L) {
  kiln__buffer vigil = {0};
  bool ok = kiln__make_vigil(kiln__check_snapshot(L), &vigil);
  kiln__push_buffer(L, &vigil);
  return ok;
}

static int vigil_stands(lua_State *L) {
  lua_pushboolean(L, kiln__vigil_stands(kiln__check_snapshot(L), kiln__check_bytes(L, 2)));
  return 1;
}

static int output_matches(lua_State *L) {
  lua_pushboolean(L, kiln__output_matches(luaL_checkstring(L, 1), kiln__check_digest(L, 2)));
  return 1;
}

static int repair(lua_State *L) {
  kiln__store_repair(kiln__check_store(L));
  return 0;
}

static int repairs(lua_State *L) {
  lua_pushnumber(L, kiln__check_store(L)->repairs);
  return 1;
}

/* On a full disk, it takes the first pass to make room for the second to write the index. */
static int prune(lua_State *L) {
  kiln__store *store = kiln__check_store(L);
  kiln__bounds bounds = {(uint64_t)luaL_checknumber(L, 2), (uint64_t)luaL_checknumber(L, 3)};
  bool ok = kiln__prune(store, bounds);
  lua_pushboolean(L, ok || kiln__prune(store, bounds));
  return 1;
}

static int totals(lua_State *L) {
  kiln__totals counted = {0};
  kiln__read_totals(kiln__check_store(L), &counted);
  lua_pushnumber(L, (double)counted.bytes);
  lua_pushnumber(L, (double)counted.entries);
  return 2;
}

static int fetch(lua_State *L, kiln__table table) {
  kiln__buffer value = {0};
  bool found = kiln__store_get(kiln__check_store(L), table, kiln__check_digest(L, 2), &value);
  kiln__push_buffer(L, &value);
  return found;
}

static int summary(lua_State *L) {
  return fetch(L, KILN__SUMMARIES);
}

static int get(lua_State *L) {
  return fetch(L, KILN__BLOBS);
}

static int put(lua_State *L) {
  kiln__store *store = kiln__check_store(L);
  kiln__digest name = kiln__check_digest(L, 2);
  kiln__bytes value = kiln__check_bytes(L, 3);
  bool ok = false;
  unsigned round = 0;
  do ok = kiln__put_blob(store, name, value);
  while (!ok && kiln__make_room(store, store->index.error, &round));
  lua_pushboolean(L, ok);
  return 1;
}

static int scratch(lua_State *L) {
  kiln__path folder;
  if (!kiln__scratch(kiln__check_store(L), folder)) return kiln__push_result(L, false);
  if (lua_toboolean(L, 2)) kiln__remove_at_exit(folder);
  lua_pushstring(L, folder);
  return 1;
}

static int digest_of(lua_State *L) {
  kiln__snapshot now = {.store = kiln__check_store(L),
                        .digest_cache.fallback = kiln__check_snapshot(L)->digest_cache.fallback};
  kiln__stat_entry *look = kiln__stat(&now, kiln__check_bytes(L, 2));
  bool is_file = look && look->kind == KILN__FILE;
  kiln__digest digest = is_file ? kiln__value_of(&now, look) : (kiln__digest){{0}};
  kiln__snapshot_clear(&now);
  if (is_file) kiln__push_bytes(L, kiln__raw(&digest));
  return is_file;
}

void kiln__bind_store(lua_State *L) {
  static const luaL_Reg METHODS[] = {
      {"hold", take_hold},
      {"look_again", look_again},
      {"choose", choose},
      {"choose_each", choose_each},
      {"vigil", make_vigil},
      {"repair", repair},
      {"repairs", repairs},
      {"prune", prune},
      {"totals", totals},
      {"get", get},
      {"summary", summary},
      {"put", put},
      {"scratch", scratch},
      {"digest", digest_of},
      {"is_private", is_private},
      {"vigil_stands", vigil_stands},
      {"set_fallback", set_fallback},
      {"__gc", close_store},
      {NULL, NULL},
  };
  static const luaL_Reg HOLD_METHODS[] = {
      {"release", release_hold}, {"__gc", release_hold}, {NULL, NULL}};
  kiln__define_class(L, STORE, METHODS);
  kiln__define_class(L, STORE, kiln__ENTRY_METHODS);
  kiln__define_class(L, STORE, kiln__ARCHIVE_METHODS);
  kiln__define_class(L, STORE, kiln__LOG_METHODS);
  kiln__define_class(L, HOLD, HOLD_METHODS);
  lua_pushcfunction(L, open_store);
  lua_setfield(L, -2, "open_store");
  lua_pushcfunction(L, output_matches);
  lua_setfield(L, -2, "output_matches");
}
