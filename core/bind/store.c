/* The store, its entries and holds on its keys, as Lua objects. */
#include "bind/bind.h"
#include "inputs/facts.h"
#include "inputs/lookup.h"
#include "store/evict.h"
#include "store/publish.h"

static const char STORE[] = "kiln.Store", HOLD[] = "kiln.Hold";

typedef struct {
  kiln__store store;
  kiln__snapshot snapshot;
} cache;

typedef struct {
  kiln__store *store;
  size_t place;
} hold;

static cache *check_cache(lua_State *L) {
  return luaL_checkudata(L, 1, STORE);
}

static kiln__store *check_store(lua_State *L) {
  return &check_cache(L)->store;
}

static kiln__entry check_entry(lua_State *L, int index) {
  kiln__entry entry;
  luaL_argcheck(L, kiln__entry_read(kiln__check_bytes(L, index), &entry), index, "not a record");
  return entry;
}

static int open_store(lua_State *L) {
  const char *folder = luaL_checkstring(L, 1), *helper = luaL_checkstring(L, 2);
  cache *self = kiln__new_object(L, STORE, sizeof *self);
  self->snapshot.store = &self->store;
  if (!kiln__store_open(&self->store, folder, helper)) return kiln__push_result(L, false);
  kiln__store_recover(&self->store);
  lua_pushstring(L, self->store.root);
  lua_pushboolean(L, self->store.writable);
  return 3;
}

static int close_store(lua_State *L) {
  kiln__snapshot_clear(&check_cache(L)->snapshot);
  kiln__store_close(check_store(L));
  return 0;
}

static int is_private(lua_State *L) {
  lua_pushboolean(L, !(check_store(L)->mode & S_IWGRP));
  return 1;
}

static int take_hold(lua_State *L) {
  kiln__store *store = check_store(L);
  kiln__digest key = kiln__check_digest(L, 2);
  hold *taken = kiln__new_object(L, HOLD, sizeof *taken);
  *taken = (hold){store, kiln__hold(store, key)};
  return 1;
}

/* Stores are kept until the state closes, and are finalised after the holds, which are younger. */
static int release_hold(lua_State *L) {
  hold *self = luaL_checkudata(L, 1, HOLD);
  kiln__unhold(self->store, self->place);
  self->place = SIZE_MAX;
  return 0;
}

static int records(lua_State *L) {
  kiln__buffer found = {0};
  kiln__digest key = lua_isnoneornil(L, 2) ? (kiln__digest){0} : kiln__check_digest(L, 2);
  kiln__entries(check_store(L), lua_isnoneornil(L, 2) ? NULL : &key, &found);
  kiln__push_buffer(L, &found);
  return 1;
}

static int look_again(lua_State *L) {
  kiln__snapshot_clear(&check_cache(L)->snapshot);
  return 0;
}

static int choose(lua_State *L) {
  kiln__query query = {luaL_checkstring(L, 3),
                       lua_toboolean(L, 4) ? KILN__DECLARED : KILN__WATCHED};
  kiln__bytes record = kiln__choose(&check_cache(L)->snapshot, query, kiln__check_bytes(L, 2));
  if (record.size) kiln__push_bytes(L, record);
  return record.size > 0;
}

static void set_outputs(lua_State *L, kiln__reader outputs) {
  kiln__digest digest = kiln__hash(kiln__rest(outputs));
  kiln__set_bytes(L, "digest", kiln__raw(&digest));
  kiln__set_bytes(L, "outputs", kiln__rest(outputs));
}

static int describe(lua_State *L) {
  static const char *const VERDICTS[] = {"built",   "refused", "failed",
                                         "missing", "killed",  "timed out"};
  static const char *const BASES[] = {"none", "declared", "watched"};
  kiln__entry entry = check_entry(L, 2);
  kiln__path folder;
  lua_createtable(L, 0, 16);
  kiln__set_bytes(L, "key", kiln__raw(&entry.id.key));
  kiln__set_bytes(L, "folder", kiln__text(kiln__entry_folder(check_store(L), entry.id, folder)));
  kiln__set_bytes(L, "verdict", kiln__text(VERDICTS[entry.verdict]));
  kiln__set_bytes(L, "basis", kiln__text(BASES[entry.basis]));
  kiln__set_bytes(L, "reason", kiln__text(entry.reason));
  kiln__set_bytes(L, "log", entry.log);
  kiln__set_bytes(L, "backend", kiln__text(entry.backend));
  kiln__set_bytes(L, "name", kiln__text(entry.name));
  kiln__set_number(L, "bytes", (double)entry.bytes);
  kiln__set_number(L, "seconds", entry.seconds);
  kiln__set_number(L, "step", (double)entry.step);
  set_outputs(L, entry.outputs);
  return 1;
}

static int last_used(lua_State *L) {
  lua_pushnumber(L, (double)kiln__entry_used(check_store(L), check_entry(L, 2).id) / 1e9);
  return 1;
}

static void put_facts_of_set(kiln__store *store, kiln__digest id, kiln__buffer *out) {
  kiln__buffer set = {0};
  kiln__read_facts(store, id, &set);
  for (kiln__reader in = kiln__read(kiln__view(&set)); kiln__more(&in);) {
    kiln__fact fact;
    size_t pair = kiln__open_list(out);
    kiln__put_bytes(out, kiln__take_bytes(&in));
    kiln__take_fixed(&in, &fact, sizeof fact);
    kiln__put_bytes(out, (kiln__bytes){&(char){(char)fact.claim}, 1});
    kiln__close_list(out, pair);
  }
  kiln__buffer_free(&set);
}

static int facts(lua_State *L) {
  kiln__store *store = check_store(L);
  kiln__entry entry = check_entry(L, 2);
  kiln__buffer out = {0};
  while (kiln__more(&entry.inputs)) put_facts_of_set(store, kiln__take_digest(&entry.inputs), &out);
  kiln__push_buffer(L, &out);
  return 1;
}

static int verify(lua_State *L) {
  kiln__store *store = check_store(L);
  kiln__entry entry = check_entry(L, 2);
  int64_t intact_at = (int64_t)(luaL_optnumber(L, 3, 0) * 1e9);
  lua_pushboolean(L, kiln__entry_is_older(store, &entry, intact_at) || kiln__verify(store, &entry));
  return 1;
}

static int repair(lua_State *L) {
  kiln__store_repair(check_store(L));
  return 0;
}

static int repairs(lua_State *L) {
  lua_pushnumber(L, check_store(L)->repairs);
  return 1;
}

static bool prune_and_delete(kiln__store *store, kiln__bounds bounds) {
  kiln__path scratch;
  bool ok = kiln__prune(store, bounds);
  if (kiln__scratch(store, scratch)) kiln__remove_tree(scratch);
  return ok;
}

/* On a full disk, it takes the first pass to make room for the second to write the index. */
static int prune(lua_State *L) {
  kiln__store *store = check_store(L);
  kiln__bounds bounds = {(uint64_t)luaL_checknumber(L, 2), (uint64_t)luaL_checknumber(L, 3)};
  bool ok = prune_and_delete(store, bounds);
  lua_pushboolean(L, ok || prune_and_delete(store, bounds));
  return 1;
}

static int totals(lua_State *L) {
  kiln__totals counted = {0};
  kiln__read_totals(check_store(L), &counted);
  lua_pushnumber(L, (double)counted.bytes);
  lua_pushnumber(L, (double)counted.entries);
  return 2;
}

static int get(lua_State *L) {
  kiln__store *store = check_store(L);
  kiln__digest name = kiln__check_digest(L, 2);
  kiln__buffer copy = {0};
  kiln__bytes value;
  if (!kiln__begin(store, KILN__READ)) return 0;
  bool found = kiln__get(&store->index, KILN__VALUES, kiln__raw(&name), &value);
  if (found) kiln__append(&copy, value.at, value.size);
  kiln__end(store);
  if (found) kiln__push_buffer(L, &copy);
  return found;
}

static int put(lua_State *L) {
  kiln__store *store = check_store(L);
  kiln__digest name = kiln__check_digest(L, 2);
  kiln__bytes value = kiln__check_bytes(L, 3);
  bool ok = kiln__begin(store, KILN__WRITE);
  if (ok) kiln__put(&store->index, KILN__VALUES, kiln__raw(&name), value);
  lua_pushboolean(L, ok && kiln__end(store));
  return 1;
}

void kiln__bind_store(lua_State *L) {
  static const luaL_Reg METHODS[] = {
      {"hold", take_hold},   {"records", records},   {"look_again", look_again},
      {"choose", choose},    {"describe", describe}, {"last_used", last_used},
      {"facts", facts},      {"verify", verify},     {"repair", repair},
      {"repairs", repairs},  {"prune", prune},       {"totals", totals},
      {"get", get},          {"put", put},           {"is_private", is_private},
      {"__gc", close_store}, {NULL, NULL},
  };
  static const luaL_Reg HOLD_METHODS[] = {
      {"release", release_hold}, {"__gc", release_hold}, {NULL, NULL}};
  kiln__define_class(L, STORE, METHODS);
  kiln__define_class(L, HOLD, HOLD_METHODS);
  lua_pushcfunction(L, open_store);
  lua_setfield(L, -2, "open_store");
}
