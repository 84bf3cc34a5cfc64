#include "inputs/recorder.h"

#include "base/clock.h"
#include "inputs/facts.h"
#include "inputs/programs.h"
#include "store/memo.h"

#include <stdlib.h>

enum { LINKS_MAX = 40 }; /* as the kernel has it */

static const char CHANGED[] = "changed during the build";

/* What the job has done with one path. */
typedef struct {
  kiln__look *look;
  bool matters, read, listed;
  bool own;         /* the job made what is there */
  bool for_want_of; /* it may have done so only because nothing was */
} usage;

/* A path being resolved: `here` has no links in it, and `rest` is still to go. */
typedef struct {
  pid_t pid;
  kiln__path here, room;
  const char *rest;
  size_t size;
  size_t own_size; /* while `here` is in a folder that the job made, the size of its path */
} walk;

void kiln__doubt(kiln__recorder *recorder, const char *subject, const char *complaint) {
  if (!recorder->doubt[0]) kiln__format(recorder->doubt, "%.1000s %s", subject, complaint);
}

static bool is_no_input(const kiln__recorder *recorder, const char *path) {
  return kiln__within(path, recorder->before.store->root) || kiln__within(path, "/proc") ||
         kiln__within(path, "/sys") ||
         (kiln__within(path, "/dev") && !kiln__within(path, "/dev/shm"));
}

static bool is_stamped(const kiln__look *look) {
  return look->kind == KILN__FILE || look->kind == KILN__LINK;
}

/* A folder's new names change both its times, and are harmless. Moving it changes only one. */
static void check_after_the_fact(kiln__recorder *recorder, const kiln__look *look) {
  int64_t changed = kiln__nanoseconds(look->info.st_ctim);
  bool moved = look->kind == KILN__FOLDER && changed != kiln__nanoseconds(look->info.st_mtim);
  if ((is_stamped(look) || moved) && changed + kiln__stamp_lag(&look->info) > recorder->since)
    kiln__doubt(recorder, kiln__map_key(look).at, CHANGED);
}

static bool is_as_before(const kiln__look *look) {
  struct stat info;
  return kiln__kind_of(kiln__map_key(look).at, &info) == look->kind &&
         (!is_stamped(look) || kiln__stamp(&info) == look->stamp);
}

/* Calls are seen before they run, so one that was to take a path over may have failed. And
 * another's change may be undone by the end and leave no trace, as when a folder above is swapped
 * back. */
static void look_again(kiln__recorder *recorder, usage *used) {
  if (used->look->kind == KILN__FOLDER) return;
  if (is_as_before(used->look))
    used->own = false;
  else if (!used->own)
    kiln__doubt(recorder, kiln__map_key(used).at, CHANGED);
}

static usage *usage_of(kiln__recorder *recorder, kiln__bytes path) {
  usage *used = kiln__map_add(&recorder->paths, path, sizeof *used);
  if (used && !used->look) {
    used->look = kiln__look_at(&recorder->before, path);
    if (used->look && recorder->since) check_after_the_fact(recorder, used->look);
  } else if (used) {
    look_again(recorder, used);
  }
  if (used && used->look) return used;
  kiln__doubt(recorder, "the recorder", "ran out of memory");
  return NULL;
}

/* The folders above the store are passed on the way to scratch, and matter only for what else is
 * in them; otherwise a cache could not be moved. */
static void make_matter(kiln__recorder *recorder, usage *used) {
  const char *path = kiln__map_key(used).at;
  if (used->matters) return;
  if (used->look->kind != KILN__FOLDER) kiln__value_of(&recorder->before, used->look);
  if (used->look->kind == KILN__FOLDER && kiln__within(recorder->before.store->root, path)) return;
  for (; used && !used->matters;
       used = kiln__map_find(&recorder->paths, kiln__parent(kiln__map_key(used).at)))
    used->matters = true;
}

/* To overwrite what it has read is not to own it: that input has changed, as the end will show.
 * Nor can a folder that holds anything be replaced; mv tries, before it moves a file into one. */
static bool takes_over(const usage *used, kiln__use use) {
  if (use == KILN__CREATES || use == KILN__UPDATES) return used->look->kind == KILN__ABSENT;
  if (used->look->kind == KILN__FOLDER) return false;
  if (use == KILN__OVERWRITES && used->look->kind == KILN__LINK) return false;
  bool consumed = used->read && used->look->kind != KILN__ABSENT;
  return (use == KILN__OVERWRITES || use == KILN__REPLACES) && !consumed;
}

static void check_use(kiln__recorder *recorder, const usage *used, kiln__use use) {
  const char *path = kiln__map_key(used).at;
  if (used->look->kind == KILN__SPECIAL && (use == KILN__READS || use == KILN__CONNECTS))
    kiln__doubt(recorder, path, "is a pipe, device or socket that a step used");
  if (used->look->is_volatile && use == KILN__READS)
    kiln__doubt(recorder, path, "is open for writing in memory, where a write leaves no trace");
  if (used->look->kind == KILN__ABSENT && use == KILN__READS && recorder->since)
    kiln__doubt(recorder, path, CHANGED);
}

static kiln__kind pass_through(const kiln__recorder *recorder, const char *path) {
  struct stat info;
  if (recorder->scratch && kiln__within(recorder->scratch, path)) return KILN__FOLDER;
  return kiln__kind_of(path, &info);
}

static kiln__kind visit(kiln__recorder *recorder, walk *at, kiln__use use) {
  if (at->own_size || is_no_input(recorder, at->here)) return pass_through(recorder, at->here);
  usage *used = usage_of(recorder, (kiln__bytes){at->here, at->size});
  if (!used) return KILN__DENIED;
  if (!used->own && takes_over(used, use)) {
    bool is_conditional = used->matters || use == KILN__CREATES || use == KILN__UPDATES;
    used->own = true;
    used->for_want_of = is_conditional && used->look->kind == KILN__ABSENT;
  }
  if (used->own) {
    at->own_size = at->size;
    return pass_through(recorder, at->here);
  }
  if (use == KILN__UPDATES) use = KILN__READS;
  used->read |= use == KILN__READS;
  make_matter(recorder, used);
  check_use(recorder, used, use);
  return used->look->kind;
}

static void cut(walk *at, size_t size) {
  at->here[at->size = size] = '\0';
  if (size < at->own_size) at->own_size = 0;
}

/* Moves to the next name in the path; false at its end. */
static bool advance(walk *at) {
  for (;;) {
    const char *name = at->rest + strspn(at->rest, "/");
    size_t size = strcspn(name, "/");
    at->rest = name + size;
    if (size == 0 || at->size + size + 1 >= PATH_MAX) return false;
    if (size == 2 && kiln__starts(name, "..")) {
      cut(at, kiln__parent(at->here).size);
    } else if (size > 1 || name[0] != '.') {
      at->here[at->size] = '/';
      memcpy(at->here + at->size + 1, name, size);
      cut(at, at->size + 1 + size);
      return true;
    }
  }
}

static bool follow_link(walk *at) {
  kiln__path target, joined;
  if (kiln__equal(at->here, "/proc/self") || kiln__equal(at->here, "/proc/thread-self"))
    kiln__format(target, "%d", at->pid);
  else if (!kiln__read_link(at->here, target))
    return false;
  at->rest = kiln__format(at->room, "%s", kiln__format(joined, "%s%s", target, at->rest));
  cut(at, target[0] == '/' ? 0 : kiln__parent(at->here).size);
  return true;
}

static void note_listing(kiln__recorder *recorder, const walk *at) {
  if (at->own_size || is_no_input(recorder, at->here)) return;
  usage *used = usage_of(recorder, (kiln__bytes){at->here, at->size});
  if (!used) return;
  kiln__digest first = kiln__value_of(&recorder->before, used->look), now;
  if (used->listed && kiln__hash_names(at->size ? at->here : "/", &now) && !kiln__same(first, now))
    kiln__doubt(recorder, at->here, CHANGED);
  used->listed = true;
}

static void resolve(kiln__recorder *recorder, pid_t pid, const char *path, kiln__use use) {
  walk at; /* Not zeroed: this runs for every system call. */
  at.pid = pid;
  at.rest = path;
  at.own_size = 0;
  cut(&at, 0);
  for (int links = 0; advance(&at);) {
    bool last = !at.rest[strspn(at.rest, "/")];
    kiln__kind kind = visit(recorder, &at, last ? use : KILN__PROBES);
    if (kind == KILN__FOLDER) continue;
    if (kind != KILN__LINK || (last && use == KILN__REPLACES)) return;
    if (++links > LINKS_MAX || !follow_link(&at)) return;
  }
  if (use == KILN__LISTS) note_listing(recorder, &at);
}

/* Returns true if `path` is a gap in a search of PATH. That is noted without the folders that lead
 * to it, as it does not matter whether they exist. */
static bool note_search(kiln__recorder *recorder, const char *path) {
  kiln__bytes folder = kiln__parent(path), name = kiln__text(path + folder.size + 1);
  uint32_t place = name.size ? kiln__place_in(recorder->search_path, folder) : 0;
  if (!place) return false;
  uint32_t *furthest = kiln__map_add(&recorder->programs, name, sizeof *furthest);
  if (!furthest) kiln__doubt(recorder, "the recorder", "ran out of memory");
  if (furthest && place > *furthest) *furthest = place;
  usage *used = usage_of(recorder, kiln__text(path));
  if (!used || used->look->kind != KILN__ABSENT) return false;
  used->matters = true;
  return true;
}

void kiln__note(kiln__recorder *recorder, pid_t pid, const char *path, kiln__use use) {
  bool seeks = use == KILN__PROBES || (use == KILN__READS && !recorder->since);
  if (kiln__asks_for_time(&recorder->time_macros, pid, path, use == KILN__READS))
    kiln__doubt(recorder, "the compiler",
                "asked for the time, as __DATE__, __TIME__ and __TIMESTAMP__ do");
  if (path[0] == '/' && !(seeks && note_search(recorder, path))) resolve(recorder, pid, path, use);
}

/* Comparing stamps catches a file that was changed and changed back. */
static void put_path_facts(kiln__recorder *recorder, kiln__snapshot *after, const usage *used,
                           kiln__buffer *facts) {
  kiln__bytes path = kiln__map_key(used);
  const kiln__look *look = used->look;
  if (used->for_want_of && !is_as_before(look))
    kiln__doubt(recorder, path.at, "was made by a step, and may be an input of the next run");
  if (!look || (used->own && !(is_stamped(look) && is_as_before(look)))) return;
  kiln__fact fact = {.claim = used->listed ? KILN__LISTING : look->kind};
  bool stamped = is_stamped(look);
  if (stamped || used->listed) fact = (kiln__fact){fact.claim, 0, look->value, kiln__hint(look)};
  if (!used->matters && !used->listed) return;
  const kiln__look *now = stamped ? kiln__look_at(after, path) : look;
  if (!now || now->stamp != look->stamp) kiln__doubt(recorder, path.at, CHANGED);
  kiln__put_fact(facts, path, fact);
}

static void put_program_fact(const char *search_path, const uint32_t *furthest,
                             kiln__buffer *facts) {
  kiln__bytes name = kiln__map_key(furthest);
  uint32_t count = kiln__matches_sought(search_path, name.at, *furthest);
  kiln__put_fact(facts, name,
                 (kiln__fact){KILN__PROGRAM, count,
                              kiln__first_matches(search_path, name.at, count),
                              kiln__search_hint(search_path)});
}

bool kiln__conclude(kiln__recorder *recorder, kiln__buffer *facts) {
  kiln__snapshot after = {.store = recorder->before.store};
  void **paths = kiln__map_sorted(&recorder->paths);
  void **programs = kiln__map_sorted(&recorder->programs);
  facts->failed |= !paths || !programs;
  for (void **each = paths; each && *each; each++) put_path_facts(recorder, &after, *each, facts);
  for (void **each = programs; each && *each; each++)
    put_program_fact(recorder->search_path, *each, facts);
  bool improved = false;
  const char *fallen = kiln__check_facts(&after, recorder->search_path, facts, &improved);
  if (fallen) kiln__doubt(recorder, fallen, CHANGED);
  free(paths);
  free(programs);
  kiln__snapshot_clear(&after);
  return !recorder->doubt[0];
}

void kiln__recorder_free(kiln__recorder *recorder) {
  kiln__snapshot_clear(&recorder->before);
  kiln__map_free(&recorder->paths);
  kiln__map_free(&recorder->programs);
  kiln__map_free(&recorder->time_macros.readers);
}
