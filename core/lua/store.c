/* Binds the store, and pins on its keys, as Lua objects. The store has more methods in entries.c,
 * archives.c, adoptions.c and logs.c, and lua/kiln/base/core.lua documents them all. */
#include "base/exit.h"
#include "deps/lookup.h"
#include "deps/side_uses.h"
#include "lua/bind.h"
#include "store/counters.h"
#include "store/evict.h"
#include "store/outputs.h"
#include "store/room.h"

#include <stdio.h>

static const char STORE[] = "kiln.Store";
static const char PIN[] = "kiln.Pin";

typedef struct {
  kiln__store store;
  kiln__snapshot snapshot;
  kiln__fallback fallback;
  kiln__counter_row row;
} store_object;

typedef struct {
  kiln__store *store;
  size_t handle; /* as kiln__pin returned it, or SIZE_MAX once it has been released */
} pin_object;

static store_object *check_object(lua_State *L) {
  return luaL_checkudata(L, 1, STORE);
}

kiln__store *kiln__check_store(lua_State *L) {
  return &check_object(L)->store;
}

kiln__store *kiln__check_store_at(lua_State *L, int index) {
  return &((store_object *)luaL_checkudata(L, index, STORE))->store;
}

kiln__snapshot *kiln__check_snapshot(lua_State *L) {
  return &check_object(L)->snapshot;
}

static int open_store(lua_State *L) {
  const char *folder = luaL_checkstring(L, 1);
  const char *helper = luaL_checkstring(L, 2);
  bool is_traced = lua_toboolean(L, 3);
  store_object *self = kiln__new_object(L, STORE, sizeof *self);
  self->snapshot = (kiln__snapshot){.store = &self->store, .traced = is_traced};
  if (!kiln__store_open(&self->store, folder, helper)) return kiln__push_result(L, false);
  kiln__store_recover(&self->store);
  lua_pushstring(L, self->store.root);
  lua_pushboolean(L, self->store.writable);
  return 3;
}

static int close_store(lua_State *L) {
  store_object *self = check_object(L);
  kiln__snapshot_clear(&self->snapshot);
  kiln__fallback_close(&self->fallback);
  kiln__release_row(&self->row);
  kiln__store_close(&self->store);
  return 0;
}

static int set_fallback(lua_State *L) {
  store_object *self = check_object(L);
  kiln__format(self->fallback.folder, "%s", luaL_checkstring(L, 2));
  self->snapshot.digest_cache.fallback = &self->fallback;
  return 0;
}

static int is_private(lua_State *L) {
  lua_pushboolean(L, !(kiln__check_store(L)->mode & S_IWGRP));
  return 1;
}

static int pin(lua_State *L) {
  kiln__store *store = kiln__check_store(L);
  kiln__digest key = kiln__check_digest(L, 2);
  pin_object *self = kiln__new_object(L, PIN, sizeof *self);
  *self = (pin_object){store, kiln__pin(store, key)};
  return 1;
}

/* A pin's store is still open here: stores are kept until the Lua state closes, and are finalised
 * after the pins, which are younger. */
static int release_pin(lua_State *L) {
  pin_object *self = luaL_checkudata(L, 1, PIN);
  kiln__unpin(self->store, self->handle);
  self->handle = SIZE_MAX;
  return 0;
}

/* The presence filter answers without a transaction for nearly every key that has an entry. */
static int may_have(lua_State *L) {
  kiln__store *store = kiln__check_store(L);
  kiln__digest key = kiln__check_digest(L, 2);
  kiln__buffer records = {0};
  bool is_likely = kiln__presence_has(&store->presence, key);
  if (!is_likely) kiln__entries(store, &key, &records);
  lua_pushboolean(L, is_likely || records.size);
  kiln__buffer_free(&records);
  return 1;
}

static int clear_snapshot(lua_State *L) {
  kiln__snapshot_clear(kiln__check_snapshot(L));
  return 0;
}

static int tell_writers(lua_State *L) {
  kiln__tell_writers(kiln__check_store(L), luaL_checkstring(L, 2));
  return 0;
}

/* Reads the kiln.Query at the top of the stack, and pops it. Its table keeps the strings alive. */
static kiln__keyed_query pop_query(lua_State *L) {
  luaL_checktype(L, -1, LUA_TTABLE);
  lua_getfield(L, -1, "key");
  lua_getfield(L, -2, "search_path");
  lua_getfield(L, -3, "takes_declared");
  lua_getfield(L, -4, "is_untraceable");
  luaL_checktype(L, -3, LUA_TSTRING);
  kiln__keyed_query query = {
      .key = kiln__check_digest(L, -4),
      .query.search_path = lua_tostring(L, -3),
      .query.source = lua_toboolean(L, -2) ? KILN__DECLARED : KILN__TRACED,
      .query.is_untraceable = lua_toboolean(L, -1),
  };
  lua_pop(L, 5);
  return query;
}

/* Stores a record in the table at the top of the stack. */
static void set_record(void *L, size_t position, kiln__bytes record) {
  kiln__push_bytes(L, record);
  lua_rawseti(L, -2, (int)position + 1);
}

static int lookup(lua_State *L) {
  kiln__snapshot *snapshot = kiln__check_snapshot(L);
  luaL_checktype(L, 2, LUA_TTABLE);
  size_t count = lua_objlen(L, 2);
  kiln__keyed_query *queries = lua_newuserdata(L, count * sizeof *queries);
  for (size_t i = 0; i < count; i++) {
    lua_rawgeti(L, 2, (int)i + 1);
    queries[i] = pop_query(L);
  }
  lua_createtable(L, (int)count, 0);
  kiln__lookup_batch(snapshot, queries, count, set_record, L);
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

/* On a full disk, the first pass makes the room that the second needs to write the index. */
static int prune(lua_State *L) {
  kiln__store *store = kiln__check_store(L);
  kiln__bounds bounds = {(uint64_t)luaL_checknumber(L, 2), (uint64_t)luaL_checknumber(L, 3)};
  bool ok = kiln__prune(store, bounds);
  if (!ok) ok = kiln__prune(store, bounds);
  lua_pushboolean(L, ok);
  return 1;
}

static int totals(lua_State *L) {
  kiln__totals counted = {0};
  kiln__read_totals(kiln__check_store(L), &counted);
  lua_pushnumber(L, (double)counted.bytes);
  lua_pushnumber(L, (double)counted.entries);
  return 2;
}

/* A kiln inside another's step counts nothing, since the step would then depend on the counters. */
static int count(lua_State *L) {
  enum { FIRST_VALUE = 4 };
  store_object *self = check_object(L);
  const char *name = luaL_checkstring(L, 2);
  kiln__counts added = {0};
  snprintf(added.note, sizeof added.note, "%s", luaL_checkstring(L, 3));
  for (int i = 0; i < KILN__COUNTERS; i++) added.values[i] = luaL_optnumber(L, FIRST_VALUE + i, 0);
  if (!self->snapshot.traced) kiln__count(&self->store, &self->row, name, &added);
  return 0;
}

static int counts(lua_State *L) {
  kiln__counts sums = kiln__read_counts(kiln__check_store(L), luaL_checkstring(L, 2));
  lua_pushstring(L, sums.note);
  for (int i = 0; i < KILN__COUNTERS; i++) lua_pushnumber(L, sums.values[i]);
  return 1 + KILN__COUNTERS;
}

static int counters_folder(lua_State *L) {
  kiln__path folder;
  lua_pushstring(L, kiln__join(folder, kiln__check_store(L)->root, "counters"));
  return 1;
}

/* Returns a table's value for the key in argument 2, or nothing. */
static int get_from(lua_State *L, kiln__table table) {
  kiln__buffer value = {0};
  bool found = kiln__store_get(kiln__check_store(L), table, kiln__check_digest(L, 2), &value);
  kiln__push_buffer(L, &value);
  return found;
}

static int get_summary(lua_State *L) {
  return get_from(L, KILN__SUMMARIES);
}

static int put_summary(lua_State *L) {
  kiln__store *store = kiln__check_store(L);
  kiln__store_put(store, KILN__SUMMARIES, kiln__check_digest(L, 2), kiln__check_bytes(L, 3));
  return 0;
}

static int get_blob(lua_State *L) {
  return get_from(L, KILN__BLOBS);
}

static int put_blob(lua_State *L) {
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
  bool remove_at_exit = lua_toboolean(L, 2);
  if (!kiln__scratch(kiln__check_store(L), folder)) return kiln__push_result(L, false);
  if (remove_at_exit) kiln__remove_at_exit(folder);
  lua_pushstring(L, folder);
  return 1;
}

/* The store's own snapshot may be older than this call, so the file gets a snapshot of its own. */
static int digest_of_file(lua_State *L) {
  kiln__snapshot now = {.store = kiln__check_store(L),
                        .digest_cache.fallback = kiln__check_snapshot(L)->digest_cache.fallback};
  kiln__stat_entry *file = kiln__stat(&now, kiln__check_bytes(L, 2));
  bool is_file = file && file->kind == KILN__FILE;
  kiln__digest digest = is_file ? kiln__value_of(&now, file) : (kiln__digest){{0}};
  kiln__snapshot_clear(&now);
  if (is_file) kiln__push_bytes(L, kiln__raw(&digest));
  return is_file;
}

void kiln__bind_store(lua_State *L) {
  static const luaL_Reg METHODS[] = {
      {"pin", pin},
      {"may_have", may_have},
      {"lookup", lookup},
      {"clear_snapshot", clear_snapshot},
      {"tell_writers", tell_writers},
      {"repair", repair},
      {"repairs", repairs},
      {"prune", prune},
      {"totals", totals},
      {"count", count},
      {"counts", counts},
      {"counters_folder", counters_folder},
      {"summary", get_summary},
      {"put_summary", put_summary},
      {"get", get_blob},
      {"put", put_blob},
      {"scratch", scratch},
      {"digest", digest_of_file},
      {"is_private", is_private},
      {"set_fallback", set_fallback},
      {"close", close_store},
      {"__gc", close_store},
      {NULL, NULL},
  };
  static const luaL_Reg PIN_METHODS[] = {
      {"release", release_pin},
      {"__gc", release_pin},
      {NULL, NULL},
  };
  kiln__define_class(L, STORE, METHODS);
  kiln__define_class(L, STORE, kiln__ENTRY_METHODS);
  kiln__define_class(L, STORE, kiln__ARCHIVE_METHODS);
  kiln__define_class(L, STORE, kiln__LOG_METHODS);
  kiln__define_class(L, STORE, kiln__ADOPTION_METHODS);
  kiln__define_class(L, PIN, PIN_METHODS);
  lua_pushcfunction(L, open_store);
  lua_setfield(L, -2, "open_store");
  lua_pushcfunction(L, output_matches);
  lua_setfield(L, -2, "output_matches");
}
