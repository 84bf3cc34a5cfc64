/* Binds core/cc to Lua, as native.h describes. A process runs one command and ends, so what these
 * functions allocate is never freed. */
#include "cli/cc/native.h"

#include "base/named_fields.h"
#include "base/spawn.h"
#include "cc/prefixes.h"
#include "cc/restore.h"
#include "cc/run.h"
#include "lua/bind.h"
#include "runner/jobserver.h"

#include <stdlib.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

static const char RUN[] = "kiln.NativeRun";

static int status = -1;    /* the command's wait status, once it has been run or restored */
static kiln__proxy *proxy; /* It is set in a proxy's child. */
static kiln__slot_lease lease = {.fd = -1};

void kiln__end_if_done(void) {
  if (proxy) _exit(EXIT_SUCCESS);
  if (status >= 0) kiln__end_as(status);
}

static void set_status(int wait_status) {
  status = wait_status;
  if (proxy) kiln__set_status(proxy, status);
}

/* ---- Hits ---- */

static int get_umask(lua_State *L) {
  lua_pushnumber(L, kiln__umask());
  return 1;
}

static int streams(lua_State *L) {
  kiln__streams described = kiln__describe_streams();
  lua_pushboolean(L, described.is_merged);
  for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++) lua_pushnumber(L, described.widths[fd]);
  return 1 + KILN__COUNT(described.widths);
}

static int has_prefixes(lua_State *L) {
  kiln__buffer room = {0};
  lua_pushboolean(L, kiln__recall_prefixes(kiln__check_store(L), luaL_checkstring(L, 2), &room));
  kiln__buffer_free(&room);
  return 1;
}

static int remember_prefixes(lua_State *L) {
  kiln__remember_prefixes(kiln__check_store(L), luaL_checkstring(L, 2),
                          kiln__read(kiln__check_bytes(L, 3)), kiln__read(kiln__check_bytes(L, 4)));
  return 0;
}

static int find(lua_State *L) {
  kiln__buffer room = {0};
  kiln__bytes record = kiln__find_effects(kiln__check_snapshot(L), kiln__check_digest(L, 2),
                                          luaL_checkstring(L, 3), &room);
  kiln__push_bytes(L, record);
  kiln__buffer_free(&room);
  return record.size > 0;
}

static int restore(lua_State *L) {
  kiln__entry entry;
  luaL_argcheck(L, kiln__entry_read(kiln__check_bytes(L, 2), &entry), 2, "not a record");
  int restored = kiln__restore(kiln__check_store(L), &entry, luaL_checkstring(L, 3));
  if (restored < 0) return 0;
  set_status(restored);
  lua_pushnumber(L, entry.seconds);
  return 1;
}

/* ---- Misses ---- */

static int start_proxy(lua_State *L) {
  proxy = kiln__start_proxy(&status);
  lua_pushboolean(L, proxy != NULL);
  return 1;
}

static int wait_for_slot(lua_State *L) {
  double width = luaL_checknumber(L, 2);
  if (width > KILN__SLOTS_MAX) width = KILN__SLOTS_MAX;
  bool has_waited =
      kiln__wait_for_slot(kiln__check_store(L), (unsigned)width, kiln__check_digest(L, 3), &lease);
  lua_pushboolean(L, has_waited);
  return 1;
}

static int jobserver(lua_State *L) {
  kiln__jobserver_address address;
  kiln__jobserver_find(lua_tostring(L, 1), &address);
  lua_pushstring(L, address.fifo);
  if (address.read_end < 0 || address.write_end < 0) return 1;
  lua_pushnumber(L, (double)address.read_end);
  lua_pushnumber(L, (double)address.write_end);
  return 3;
}

static int fail(lua_State *L) {
  (void)L;
  set_status(W_EXITCODE(EXIT_FAILURE, 0));
  return 0;
}

static char **as_vector(lua_State *L, kiln__reader texts) {
  kiln__buffer vector = {0};
  while (kiln__more(&texts))
    kiln__append(&vector, &(const char *){kiln__take_text(&texts)}, sizeof(char *));
  kiln__append(&vector, &(char *){NULL}, sizeof(char *));
  if (vector.failed) luaL_error(L, "not enough memory");
  return (char **)vector.at;
}

/* Reads the message that lua/kiln/front/cc/native.lua calls a kiln.RunSpec. */
static void read_spec(lua_State *L, kiln__bytes message, kiln__run_in_place *run) {
  kiln__fields fields = kiln__read_fields(message);
  kiln__recorder *recorder = &run->recorder;
  run->argv = as_vector(L, kiln__take_list(kiln__field(&fields, "argv")));
  run->env = as_vector(L, kiln__take_list(kiln__field(&fields, "env")));
  run->folder = kiln__take_text(kiln__field(&fields, "folder"));
  run->temporary = kiln__take_text(kiln__field(&fields, "temporary"));
  run->free_descriptors = kiln__take_list(kiln__field(&fields, "free_descriptors"));
  run->output.is_held = kiln__flag(&fields, "holds_output");
  recorder->search_path = kiln__take_text(kiln__field(&fields, "search_path"));
  recorder->noise = kiln__take_list(kiln__field(&fields, "noise"));
  recorder->time_macros.suffixes = kiln__take_list(kiln__field(&fields, "source_suffixes"));
  recorder->time_macros.zone_paths = kiln__take_list(kiln__field(&fields, "zone_paths"));
  if (kiln__has_field(&fields, "scratch"))
    recorder->scratch = kiln__take_text(kiln__field(&fields, "scratch"));
  if (kiln__has_field(&fields, "checkout"))
    recorder->checkout = kiln__checkout_at(kiln__take_text(kiln__field(&fields, "checkout")));
  if (fields.cursor.bad || !run->argv[0]) luaL_error(L, "a run's spec is malformed");
}

/* Sets a field of the table on top of the stack to a list of wire texts, and frees them. */
static void set_list(lua_State *L, const char *field, kiln__buffer *texts) {
  if (texts->failed) luaL_error(L, "not enough memory");
  lua_newtable(L);
  int count = 0;
  for (kiln__reader in = kiln__read(kiln__view(texts)); kiln__more(&in);) {
    kiln__push_bytes(L, kiln__take_bytes(&in));
    lua_rawseti(L, -2, ++count);
  }
  lua_setfield(L, -2, field);
  kiln__buffer_free(texts);
}

/* Lists a map's keys. With `resolves`, they are paths, and their links are resolved. */
static void set_keys(lua_State *L, const char *field, const kiln__map *map, bool resolves) {
  kiln__buffer texts = {0};
  kiln__path real;
  void **values = kiln__map_sorted(map);
  texts.failed = !values;
  for (void **each = values; each && *each; each++) {
    const char *key = kiln__map_key(*each).at;
    kiln__put_text(&texts, resolves && realpath(key, real) ? real : key);
  }
  free(values);
  set_list(L, field, &texts);
}

static void set_flag(lua_State *L, const char *field, bool value) {
  lua_pushboolean(L, value);
  lua_setfield(L, -2, field);
}

/* A command that could not be run has no changes. */
static kiln__reader changes_of(const kiln__run_in_place *run) {
  kiln__effects effects;
  bool is_whole = kiln__effects_read(kiln__view(&run->effects), &effects);
  return is_whole ? effects.changes : kiln__read(kiln__text(""));
}

/* Pushes a kiln.Run. */
static void describe(lua_State *L, const kiln__run_in_place *run) {
  const kiln__recorder *recorder = &run->recorder;
  kiln__buffer texts = {0};
  kiln__path path;
  lua_newtable(L);
  set_flag(L, "has_succeeded", run->has_run && run->status == 0);
  set_flag(L, "was_signalled", run->has_run && WIFSIGNALED(run->status));
  set_flag(L, "has_printed", run->output.copy.size > 0);
  set_flag(L, "has_listed_temporary", run->in_place.has_listed_temporary);
  kiln__set_number(L, "seconds", run->seconds);
  if (recorder->uncacheable_reason[0])
    kiln__set_bytes(L, "uncacheable_reason", kiln__text(recorder->uncacheable_reason));
  set_keys(L, "programs", &recorder->executed, true);
  set_keys(L, "libraries", &recorder->libraries, false);
  kiln__list_reads(recorder, &texts);
  set_list(L, "reads", &texts);
  for (kiln__reader in = changes_of(run); kiln__more(&in);) {
    kiln__change change = kiln__take_change(&in);
    if (change.kind != KILN__FILE) continue;
    kiln__put_text(&texts, change.path[0] == '/' ? change.path
                                                 : kiln__join(path, run->folder, change.path));
  }
  set_list(L, "writes", &texts);
}

static int run_command(lua_State *L) {
  kiln__buffer spec = {0};
  kiln__store *store = kiln__check_store(L);
  kiln__bytes given = kiln__check_bytes(L, 2);
  if (!proxy) return luaL_error(L, "a command can be run only behind a proxy");
  kiln__append(&spec, given.at, given.size);
  kiln__run_in_place *run = kiln__new_object(L, RUN, sizeof *run);
  run->proxy = proxy;
  run->lease = &lease;
  run->recorder.before.store = store;
  read_spec(L, kiln__view(&spec), run);
  kiln__run_command(run);
  describe(L, run);
  lua_insert(L, -2);
  lua_setfield(L, -2, "native");
  return 1;
}

static int publish(lua_State *L) {
  kiln__run_in_place *run = luaL_checkudata(L, 1, RUN);
  kiln__fields fields = kiln__read_fields(kiln__check_bytes(L, 2));
  kiln__buffer record = {0};
  kiln__entry entry = {.id.key = kiln__take_digest(kiln__field(&fields, "key"))};
  entry.backend = kiln__take_text(kiln__field(&fields, "backend"));
  entry.name = kiln__take_text(kiln__field(&fields, "name"));
  run->in_place.ignores_old_outputs = kiln__flag(&fields, "ignores_old_outputs");
  if (fields.cursor.bad) return luaL_error(L, "an entry's spec is malformed");
  if (kiln__publish_run(run, entry, &record)) {
    kiln__push_buffer(L, &record);
    return 1;
  }
  lua_pushnil(L);
  lua_pushstring(L, run->recorder.uncacheable_reason);
  return 2;
}

/* What a held command leaves running ends with this process, as nothing would check its work. */
static int adopt_status(lua_State *L) {
  kiln__run_in_place *run = luaL_checkudata(L, 1, RUN);
  run->lingers = false;
  kiln__set_status(proxy, run->status);
  return 0;
}

/* Another run may then write the same files without seeming to race with this one. */
static int discard(lua_State *L) {
  kiln__run_in_place *run = luaL_checkudata(L, 1, RUN);
  kiln__side_uses_free(&run->side);
  run->side = (kiln__side_uses){0};
  return 0;
}

static int detach(lua_State *L) {
  kiln__spawned child;
  char **argv = as_vector(L, kiln__read(kiln__check_bytes(L, 1)));
  if (argv[0] && kiln__spawn(&child, (const char *const *)argv, -1)) {
    setpriority(PRIO_PROCESS, (id_t)child.pid, PRIO_MAX);
    kiln__disown(&child);
  }
  free(argv);
  return 0;
}

static bool contains(kiln__bytes bytes, kiln__bytes text) {
  return bytes.size && memmem(bytes.at, bytes.size, text.at, text.size);
}

/* A text may be split between two chunks of output, so each stream's chunks are joined first. */
static int has_text(lua_State *L) {
  const kiln__run_in_place *run = luaL_checkudata(L, 1, RUN);
  kiln__bytes text = kiln__check_bytes(L, 2);
  bool is_found = contains(kiln__rest(changes_of(run)), text);
  kiln__buffer printed[KILN__CHANNELS_MAX] = {0};
  kiln__output_join(&run->output, printed);
  for (int i = 0; i < KILN__CHANNELS_MAX; i++) {
    is_found = is_found || printed[i].failed || contains(kiln__view(&printed[i]), text);
    kiln__buffer_free(&printed[i]);
  }
  lua_pushboolean(L, is_found);
  return 1;
}

static int finish(lua_State *L) {
  kiln__run_in_place *run = luaL_checkudata(L, 1, RUN);
  if (run->lingers) kiln__outlive_command(run);
  return 0;
}

int kiln__open_cc(lua_State *L) {
  static const luaL_Reg METHODS[] = {{"publish", publish}, {"adopt_status", adopt_status},
                                     {"discard", discard}, {"has_text", has_text},
                                     {"finish", finish},   {NULL, NULL}};
  static const luaL_Reg FUNCTIONS[] = {
      {"umask", get_umask},
      {"has_prefixes", has_prefixes},
      {"remember_prefixes", remember_prefixes},
      {"streams", streams},
      {"find", find},
      {"restore", restore},
      {"start_proxy", start_proxy},
      {"wait_for_slot", wait_for_slot},
      {"jobserver", jobserver},
      {"fail", fail},
      {"run", run_command},
      {"detach", detach},
      {NULL, NULL},
  };
  kiln__define_class(L, RUN, METHODS);
  lua_newtable(L);
  luaL_setfuncs(L, FUNCTIONS, 0);
  return 1;
}
