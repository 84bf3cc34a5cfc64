/* Decodes the arguments and flags of open, execve, rename and the other calls that take a path. */
#include "tracer/paths.h"

#include "deps/pseudo.h"
#include "store/digests.h"
#include "tracer/faults.h"
#include "tracer/interpreter.h"

#include <fcntl.h>
#include <linux/openat2.h>
#include <stdio.h>
#include <sys/xattr.h>
#include <unistd.h>

enum { INTERPRETERS_MAX = 6 }; /* The kernel allows four scripts, a binary and its loader. */

#ifndef RESOLVE_CACHED
#define RESOLVE_CACHED 0x20
#endif

/* These flags of openat2 can make an open fail, but never change which file it finds. */
static const uint64_t RESTRICTIONS = RESOLVE_NO_XDEV | RESOLVE_NO_MAGICLINKS | RESOLVE_NO_SYMLINKS |
                                     RESOLVE_BENEATH | RESOLVE_CACHED;

/* An absolute path. Its first `root_size` bytes serve as "/" while the rest is resolved, as with
 * RESOLVE_IN_ROOT. */
typedef struct {
  const char *path;
  size_t root_size;
} target;

static void note(const kiln__stop *at, target file, kiln__use use) {
  kiln__thread *thread = at->thread;
  bool needs_confirming =
      kiln__note_beneath(at->recorder, thread->pid, file.path, file.root_size, use);
  if (!needs_confirming) return;
  thread->wants_result = true;
  thread->expects_absence = true;
}

/* Remembers the current instruction if it lies in the dynamic loader. */
static void find_loader(void *context, const char *file, bool holds_site) {
  const kiln__stop *at = context;
  if (holds_site && (kiln__starts(basename(file), "ld-") || kiln__starts(basename(file), "ld.so")))
    at->thread->loader_site = at->site;
}

/* Tells the dynamic loader's opens from the program's. The loader opens ld.so.cache, and then each
 * library, from one and the same instruction. */
static kiln__use use_of_reading(const kiln__stop *at, const char *path) {
  bool is_cache = kiln__equal(basename(path), "ld.so.cache");
  if (is_cache && at->site != at->thread->loader_site) kiln__each_mapping(at, find_loader);
  if (at->site != at->thread->loader_site) return KILN__READS;
  if (is_cache) return KILN__SEEKS_LIBRARIES;
  kiln__note_library(at->recorder, basename(path));
  return KILN__READS;
}

/* A file that a command in place creates is its output, even if it would not have emptied an older
 * one. Only a file that is opened for appending may be others' too. */
static void note_open_to_write(const kiln__stop *at, target file, uint64_t flags) {
  bool creates = flags & O_CREAT;
  bool makes_output = at->recorder->in_place && creates && !(flags & O_APPEND);
  kiln__check_destination(at, file.path);
  if (creates && (flags & O_EXCL)) {
    note(at, file, KILN__CREATES);
  } else if (flags & O_TRUNC) {
    note(at, file, creates ? KILN__APPENDS : KILN__WRITES);
    note(at, file, KILN__OVERWRITES);
  } else if ((flags & O_ACCMODE) == O_WRONLY && !makes_output) {
    kiln__use creating = flags & O_APPEND ? KILN__EXTENDS : KILN__APPENDS;
    note(at, file, creates ? creating : KILN__WRITES);
  } else {
    note(at, file, creates ? KILN__UPDATES : KILN__READS);
    if ((flags & O_ACCMODE) == O_RDWR) note(at, file, KILN__WRITES);
  }
}

/* A process's status file in /proc shows its affinity. A shell opens its terminal as it starts,
 * without blocking, only to learn whether it has one. */
static void note_open(const kiln__stop *at, target file, uint64_t flags) {
  if (at->recorder->in_place && kiln__equal(file.path, "/dev/tty") && !(flags & O_NONBLOCK))
    kiln__mark_uncacheable(at->recorder, "a program", "opened the terminal");
  at->thread->uses_affinity = kiln__is_pseudo(file.path);
  if (flags & O_PATH)
    note(at, file, KILN__PROBES);
  else if (flags & (O_ACCMODE | O_CREAT | O_TRUNC))
    note_open_to_write(at, file, flags);
  else
    note(at, file, use_of_reading(at, file.path));
}

static void note_open_how(const kiln__stop *at, int folder, const char *name, uint64_t address) {
  struct open_how how = {0};
  kiln__path root, room;
  kiln__peek_at(at, address, &how, sizeof how);
  if (how.resolve & ~(RESTRICTIONS | RESOLVE_IN_ROOT))
    kiln__mark_uncacheable(at->recorder, "a step",
                           "opened a file in a way that kiln does not know");
  if (!(how.resolve & RESOLVE_IN_ROOT)) {
    note_open(at, (target){kiln__absolute(at, folder, name, room), 0}, how.flags);
    return;
  }
  size_t root_size = kiln__parent(kiln__absolute(at, folder, "", root)).size;
  const char *path = kiln__absolute(at, folder, name + strspn(name, "/"), room);
  note_open(at, (target){path, root_size}, how.flags);
}

/* Whether running a program would change the user, the group or the capabilities. The kernel
 * withholds such privileges from a traced process. */
static bool grants_privilege(const char *program, const struct stat *info) {
  if ((info->st_mode & S_ISUID) && info->st_uid != geteuid()) return true;
  if (geteuid() == 0) return false;
  bool sets_group = (info->st_mode & S_ISGID) && (info->st_mode & S_IXGRP);
  return (sets_group && info->st_gid != getegid()) ||
         getxattr(program, "security.capability", NULL, 0) > 0;
}

/* Reports a program, and then the chain of interpreters that the kernel will open for it. */
static void note_program(const kiln__stop *at, const char *path, int depth) {
  kiln__path interpreter, room;
  struct stat info;
  note(at, (target){path, 0}, KILN__READS);
  if (stat(path, &info) != 0 || !S_ISREG(info.st_mode)) return;
  at->thread->wants_result = true;
  kiln__recorder_add(at->recorder, &at->recorder->executed, kiln__text(path), 0);
  kiln__program_kind kind = kiln__read_interpreter(path, interpreter);
  if (kind != KILN__SCRIPT) at->outcome->resists_tracing |= grants_privilege(path, &info);
  if (kind == KILN__FOREIGN_BINARY)
    kiln__mark_uncacheable(at->recorder, path, "is for another architecture");
  if (interpreter[0] && depth < INTERPRETERS_MAX)
    note_program(at, kiln__absolute(at, AT_FDCWD, interpreter, room), depth + 1);
}

/* Only an empty folder can be removed, so removing a folder depends on its listing. */
static void note_removal(const kiln__stop *at, target file, bool is_folder) {
  kiln__check_scratch(at);
  if (is_folder) kiln__note(at->recorder, at->thread->pid, file.path, KILN__LISTS);
  note(at, file, KILN__REMOVES);
}

static kiln__use use_of_renaming(uint64_t flags) {
  if (flags & RENAME_EXCHANGE) return KILN__READS;
  return flags & RENAME_NOREPLACE ? KILN__FILLS : KILN__REPLACES;
}

static uint64_t stat_hash_of_listed(const kiln__stop *at) {
  kiln__path link;
  struct stat info;
  kiln__descriptor_link(at, (int)at->thread->args[0], link);
  return stat(link, &info) == 0 ? kiln__hash_stat(&info) : 0;
}

/* A folder is listed in several calls. Its stat hash is kept so that kiln__confirm_path can notice
 * a change during each of them. */
static void note_listing(const kiln__stop *at, target folder) {
  uint64_t raw_stat_hash = stat_hash_of_listed(at);
  if (!kiln__note(at->recorder, at->thread->pid, folder.path, KILN__LISTS)) return;
  at->thread->folder_stat_hash = raw_stat_hash;
  at->thread->wants_result = true;
}

/* `next` is the argument after the path, where a call has its flags or mode. */
static void note_use(const kiln__stop *at, target file, int action, uint64_t next) {
  switch (action) {
  case KILN__OPENS:
    note_open(at, file, next);
    break;
  case KILN__TESTS_ACCESS:
    note(at, file, KILN__PROBES);
    if (next & W_OK) note(at, file, KILN__WRITES);
    break;
  case KILN__EXECUTES:
    at->thread->uses_affinity = true; /* The thread may come out of the call with another id. */
    note_program(at, file.path, 0);
    break;
  case KILN__LISTS:
    note_listing(at, file);
    break;
  case KILN__RENAMES_TO:
    note(at, file, use_of_renaming(next));
    break;
  case KILN__REMOVES:
  case KILN__REMOVES_FOLDER:
    note_removal(at, file, action == KILN__REMOVES_FOLDER);
    break;
  case KILN__UNLINKS:
    note_removal(at, file, next & AT_REMOVEDIR);
    break;
  default:
    note(at, file, (kiln__use)action);
    at->thread->wants_result |= action == KILN__CREATES || action == KILN__WRITES;
  }
}

/* With an empty or null path, a call refers to its descriptor. Most such calls need no report,
 * because the file was recorded when it was opened. */
void kiln__note_path_call(const kiln__stop *at, const kiln__call_row *row) {
  const uint64_t *args = at->thread->args;
  kiln__path name, room;
  bool has_name = row->argument != KILN__NO_ARGUMENT && args[row->argument];
  name[0] = '\0';
  if (has_name && !kiln__peek_path(at, args[row->argument], name)) return;
  bool acts_on_descriptor = row->action == KILN__LISTS || row->action == KILN__READS_ATTRIBUTES ||
                            row->action == KILN__OBSERVES || row->action == KILN__EXECUTES;
  if (!name[0] && !acts_on_descriptor) return;
  int folder = row->folder == KILN__NO_ARGUMENT ? AT_FDCWD : (int)args[row->folder];
  uint64_t next = args[row->argument + 1];
  if (row->action == KILN__OPENS_HOW)
    note_open_how(at, folder, name, next);
  else
    note_use(at, (target){kiln__absolute(at, folder, name, room), 0}, row->action, next);
}

void kiln__confirm_path(const kiln__stop *at, bool has_succeeded) {
  const kiln__thread *thread = at->thread;
  bool has_appeared = thread->expects_absence && has_succeeded;
  bool has_changed =
      thread->folder_stat_hash && thread->folder_stat_hash != stat_hash_of_listed(at);
  if (has_appeared || has_changed)
    kiln__mark_uncacheable(at->recorder, "a folder", "changed while a step looked in it");
}

static void note_mapped(void *context, const char *file, bool holds_site) {
  const kiln__stop *at = context;
  (void)holds_site;
  kiln__note(at->recorder, at->thread->pid, file, KILN__PROBES);
}

void kiln__note_image(const kiln__stop *at) {
  kiln__each_mapping(at, note_mapped);
}
