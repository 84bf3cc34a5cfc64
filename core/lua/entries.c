/* Binds the store's methods on entries. Lua holds an entry as its record, which is a string, and
 * lua/kiln/base/core.lua documents the methods. */
#include "base/clock.h"
#include "cc/restore.h"
#include "deps/manifest.h"
#include "lua/bind.h"
#include "store/evict.h"
#include "store/outputs.h"
#include "store/publish.h"
#include "store/room.h"
#include "store/timeline.h"

#include <errno.h>

static kiln__entry check_entry(lua_State *L, int index) {
  kiln__entry entry;
  luaL_argcheck(L, kiln__entry_read(kiln__check_bytes(L, index), &entry), index, "not a record");
  return entry;
}

static int records(lua_State *L) {
  kiln__buffer found = {0};
  kiln__store *store = kiln__check_store(L);
  kiln__bytes start = lua_isnoneornil(L, 2) ? kiln__text("") : kiln__check_bytes(L, 2);
  luaL_argcheck(L, start.size <= sizeof(kiln__digest), 2, "not a key, or the start of one");
  kiln__table table = lua_toboolean(L, 3) ? KILN__TOMBSTONES : KILN__ENTRIES;
  if (table == KILN__TOMBSTONES || start.size < sizeof(kiln__digest)) {
    kiln__list_entries(store, table, start, &found);
  } else {
    kiln__digest key = kiln__check_digest(L, 2);
    kiln__entries(store, &key, &found);
  }
  kiln__push_buffer(L, &found);
  return 1;
}

static int neighbours(lua_State *L) {
  kiln__buffer keys = {0};
  kiln__entry like = {.backend = luaL_checkstring(L, 2),
                      .name = luaL_checkstring(L, 3),
                      .created = luaL_checknumber(L, 4)};
  kiln__neighbours(kiln__check_store(L), &like, (size_t)luaL_checkinteger(L, 5), &keys);
  kiln__push_buffer(L, &keys);
  return 1;
}

static void set_outputs(lua_State *L, kiln__reader outputs) {
  kiln__digest digest = kiln__hash(kiln__rest(outputs));
  kiln__set_bytes(L, "digest", kiln__raw(&digest));
  kiln__set_bytes(L, "outputs", kiln__rest(outputs));
}

static int describe(lua_State *L) {
  static const char *const STATUSES[] = {"built",  "refused",   "failed",   "missing",
                                         "killed", "timed out", "no memory"};
  static const char *const SOURCES[] = {"none", "declared", "watched"};
  kiln__entry entry = check_entry(L, 2);
  kiln__path folder;
  lua_createtable(L, 0, 16);
  kiln__set_bytes(L, "key", kiln__raw(&entry.id.key));
  kiln__set_bytes(L, "variant", kiln__raw(&entry.id.variant));
  kiln__set_bytes(L, "folder",
                  kiln__text(kiln__entry_folder(kiln__check_store(L), entry.id, folder)));
  kiln__set_bytes(L, "status", kiln__text(STATUSES[entry.status]));
  kiln__set_bytes(L, "dependency_source", kiln__text(SOURCES[entry.source]));
  kiln__set_bytes(L, "reason", kiln__text(entry.reason));
  kiln__set_bytes(L, "log", entry.log);
  kiln__set_bytes(L, "backend", kiln__text(entry.backend));
  kiln__set_bytes(L, "name", kiln__text(entry.name));
  kiln__set_number(L, "bytes", (double)entry.bytes);
  kiln__set_number(L, "seconds", entry.seconds);
  kiln__set_number(L, "created", entry.created);
  kiln__set_number(L, "step", (double)entry.step);
  lua_pushboolean(L, kiln__entry_is_suspect(entry));
  lua_setfield(L, -2, "is_suspect");
  bool is_reported = kiln__same(entry.fingerprint, KILN__REPORTED);
  lua_pushboolean(L, is_reported);
  lua_setfield(L, -2, "is_reported");
  if (!is_reported && !kiln__same(entry.fingerprint, (kiln__digest){0}))
    kiln__set_bytes(L, "fingerprint", kiln__raw(&entry.fingerprint));
  set_outputs(L, entry.outputs);
  return 1;
}

static void push_hex(lua_State *L, kiln__digest digest) {
  kiln__hex text;
  lua_pushlstring(L, kiln__to_hex(text, digest), 2 * sizeof digest);
}

/* Returns only what a cache hit needs, which costs a fraction of `describe`. */
static int peek(lua_State *L) {
  kiln__entry entry = check_entry(L, 2);
  kiln__path folder, path;
  if (entry.status != KILN__BUILT) return 0;
  push_hex(L, entry.id.key);
  push_hex(L, kiln__hash(kiln__rest(entry.outputs)));
  kiln__push_bytes(L, entry.log);
  lua_pushnumber(L, entry.seconds);
  if (!kiln__more(&entry.outputs)) return 4;
  kiln__reader first = kiln__take_list(&entry.outputs);
  kiln__entry_folder(kiln__check_store(L), entry.id, folder);
  lua_pushstring(L, kiln__join(path, folder, kiln__take_text(&first)));
  return 5;
}

static int last_used(lua_State *L) {
  lua_pushnumber(L, (double)kiln__entry_used(kiln__check_store(L), check_entry(L, 2).id) / 1e9);
  return 1;
}

static int verify(lua_State *L) {
  kiln__store *store = kiln__check_store(L);
  kiln__entry entry = check_entry(L, 2);
  bool is_intact = kiln__outputs_match(store, &entry);
  if (!is_intact) kiln__invalidate(store, entry.id);
  lua_pushboolean(L, is_intact);
  return 1;
}

/* Says whether an entry has its outputs and its manifests, whether or not those are valid. */
static int is_whole(lua_State *L) {
  kiln__store *store = kiln__check_store(L);
  kiln__entry entry = check_entry(L, 2);
  kiln__buffer manifests = {0};
  bool ok = kiln__outputs_match(store, &entry);
  while (ok && kiln__more(&entry.inputs))
    ok = kiln__store_get(store, KILN__MANIFESTS, kiln__take_digest(&entry.inputs), &manifests);
  kiln__buffer_free(&manifests);
  lua_pushboolean(L, ok);
  return 1;
}

static int touch(lua_State *L) {
  kiln__entry_touch(kiln__check_store(L), check_entry(L, 2).id);
  return 0;
}

static int forget(lua_State *L) {
  kiln__delete_entry(kiln__check_store(L), check_entry(L, 2).id);
  return 0;
}

static bool is_stale(kiln__snapshot *now, const char *search_path, kiln__bytes path,
                     kiln__dependency dependency) {
  kiln__buffer one = {0};
  bool improved = false;
  kiln__put_dependency(&one, path, dependency);
  bool stale = kiln__check_manifest(now, search_path, &one, &improved) != NULL;
  kiln__buffer_free(&one);
  return stale;
}

/* Appends a {path, kind, value} list for each dependency, or with a search path for each stale one.
 */
static void put_dependencies(kiln__snapshot *now, const char *search_path, kiln__bytes manifest,
                             bool with_queries, kiln__buffer *out) {
  for (kiln__reader in = kiln__read(manifest); kiln__more(&in);) {
    kiln__dependency dependency;
    kiln__bytes path = kiln__take_dependency(&in, &dependency);
    if (dependency.kind == KILN__CHECKOUT) continue;
    if (!with_queries && kiln__is_query(dependency.kind)) continue;
    if (search_path && !is_stale(now, search_path, path, dependency)) continue;
    size_t triple = kiln__open_list(out);
    kiln__put_text(out, path.at); /* This leaves out the library names that may follow. */
    kiln__put_bytes(out, (kiln__bytes){&(char){(char)dependency.kind}, 1});
    kiln__put_digest(out, dependency.value);
    kiln__close_list(out, triple);
  }
}

static int dependencies(lua_State *L) {
  kiln__snapshot now = {.store = kiln__check_store(L)};
  kiln__entry entry = check_entry(L, 2);
  const char *search_path = luaL_optstring(L, 3, NULL);
  kiln__buffer manifests = {0}, out = {0};
  while (kiln__more(&entry.inputs))
    kiln__store_get(now.store, KILN__MANIFESTS, kiln__take_digest(&entry.inputs), &manifests);
  put_dependencies(&now, search_path, kiln__view(&manifests), lua_toboolean(L, 4), &out);
  kiln__snapshot_clear(&now);
  kiln__buffer_free(&manifests);
  kiln__push_buffer(L, &out);
  return 1;
}

static int changes(lua_State *L) {
  kiln__entry entry = check_entry(L, 2);
  kiln__buffer paths = {0};
  kiln__list_changes(kiln__check_store(L), &entry, &paths);
  kiln__push_buffer(L, &paths);
  return 1;
}

/* Publishes an entry whose only output is a file with this text. */
static bool publish_text(kiln__store *store, kiln__entry *entry, kiln__bytes text) {
  kiln__path scratch, folder, file;
  kiln__hex name;
  kiln__reader outputs = entry->outputs;
  kiln__reader output = kiln__take_list(&outputs);
  if (!kiln__scratch(store, scratch)) return false;
  kiln__join(folder, scratch, kiln__to_hex(name, kiln__unique()));
  kiln__join(file, folder, kiln__take_text(&output));
  bool ok = kiln__store_mkdir(store, folder) && kiln__write_file(file, text);
  if (ok) entry->bytes = kiln__make_read_only(store, folder) + entry->log.size;
  ok = ok && kiln__publish(store, entry, folder, kiln__text(""));
  int error = errno;
  kiln__remove_tree(folder);
  errno = error;
  return ok;
}

/* Stores a blob as an entry. The arguments are key, variant, backend, log, outputs, text, seconds.
 */
static int keep(lua_State *L) {
  kiln__entry entry = {.id = {kiln__check_digest(L, 2), kiln__check_digest(L, 3)},
                       .source = KILN__TRACED,
                       .inputs = kiln__read(kiln__text("")),
                       .backend = luaL_checkstring(L, 4),
                       .log = kiln__check_bytes(L, 5),
                       .outputs = kiln__read(kiln__check_bytes(L, 6)),
                       .seconds = luaL_checknumber(L, 8),
                       .created = kiln__time_of_day(),
                       .reason = "",
                       .name = ""};
  kiln__store *store = kiln__check_store(L);
  bool ok = false;
  unsigned round = 0;
  do ok = publish_text(store, &entry, kiln__check_bytes(L, 7));
  while (!ok && kiln__make_room(store, errno, &round));
  lua_pushboolean(L, ok);
  return 1;
}

/* The arguments are key, backend, name and reason. The timeline lists only entries that name a
 * manifest, so this names one that does not exist. */
static int note_uncached(lua_State *L) {
  kiln__buffer inputs = {0};
  kiln__entry entry = {.id.key = kiln__check_digest(L, 2),
                       .source = KILN__UNCACHED,
                       .outputs = kiln__read(kiln__text("")),
                       .backend = luaL_checkstring(L, 3),
                       .name = luaL_checkstring(L, 4),
                       .reason = luaL_checkstring(L, 5),
                       .log = kiln__text(""),
                       .created = kiln__time_of_day(),
                       .revision = KILN__REVISION};
  kiln__store *store = kiln__check_store(L);
  kiln__put_digest(&inputs, (kiln__digest){0});
  entry.inputs = kiln__read(kiln__view(&inputs));
  kiln__note_uncached(store, &entry);
  kiln__buffer_free(&inputs);
  return 0;
}

const luaL_Reg kiln__ENTRY_METHODS[] = {
    {"records", records},
    {"neighbours", neighbours},
    {"describe", describe},
    {"peek", peek},
    {"last_used", last_used},
    {"verify", verify},
    {"is_whole", is_whole},
    {"touch", touch},
    {"forget", forget},
    {"dependencies", dependencies},
    {"changes", changes},
    {"keep", keep},
    {"note_uncached", note_uncached},
    {NULL, NULL},
};
