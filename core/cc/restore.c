/* Restores a cached command's effects, in two passes. The first prepares every change and can be
 * undone, and the second gives the files their names. */
#include "cc/restore.h"

#include "cc/output.h"
#include "deps/lookup.h"
#include "store/publish.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct {
  kiln__change change;
  bool is_occupied; /* Something is at the path already. */
  int fd;           /* the new file, or -1 */
  kiln__hex name;   /* the new file's name in its folder, if it needed one; or "" */
} prepared;

/* The effects are hashed when they are loaded, so the lookup need not read them. */
kiln__bytes kiln__find_effects(kiln__snapshot *snapshot, kiln__digest key, const char *search_path,
                               kiln__buffer *room) {
  kiln__query query = {.search_path = search_path, .source = KILN__TRACED, .ignores_outputs = true};
  return kiln__lookup(snapshot, query, key, room);
}

/* Maps an entry's one output with these flags, and gives the digest that it should have. */
static kiln__bytes map_effects(const kiln__store *store, const kiln__entry *entry, int flags,
                               kiln__digest *digest) {
  kiln__path folder, path;
  kiln__reader outputs = entry->outputs;
  kiln__reader output = kiln__take_list(&outputs);
  kiln__join(path, kiln__entry_folder(store, entry->id, folder), kiln__take_text(&output));
  *digest = kiln__take_digest(&output);
  return kiln__map_file(path, flags);
}

/* The pages that hold the files' contents are never read. */
void kiln__list_changes(const kiln__store *store, const kiln__entry *entry, kiln__buffer *paths) {
  kiln__effects effects;
  kiln__bytes bytes = map_effects(store, entry, 0, &(kiln__digest){0});
  bool is_whole = kiln__effects_read(bytes, &effects);
  while (is_whole && kiln__more(&effects.changes))
    kiln__put_text(paths, kiln__take_change(&effects.changes).path);
  if (bytes.size) munmap((void *)bytes.at, bytes.size);
}

/* Maps an entry's effects for the life of the process, or invalidates the entry. */
static bool load_effects(kiln__store *store, const kiln__entry *entry, kiln__effects *effects) {
  kiln__digest digest;
  kiln__bytes bytes = map_effects(store, entry, MAP_POPULATE, &digest);
  if (kiln__same(kiln__hash(bytes), digest) && kiln__effects_read(bytes, effects)) return true;
  kiln__invalidate(store, entry->id);
  return false;
}

/* Nothing shows whether the command would write into what is at a path, or replace it. The two come
 * to the same only for a writable file of this user's, with one name and the right mode. */
static bool may_replace(const kiln__change *change, kiln__kind kind, const struct stat *info) {
  if (kind == KILN__ABSENT) return true;
  if (change->kind == KILN__FOLDER) return false;
  if (change->kind != KILN__FILE) return kind == KILN__FILE || kind == KILN__LINK;
  return kind == KILN__FILE && info->st_nlink == 1 && (info->st_mode & ALLPERMS) == change->mode &&
         info->st_uid == geteuid() && faccessat(AT_FDCWD, change->path, W_OK, AT_EACCESS) == 0;
}

/* Gives the path of another name in the same folder. */
static char *beside(const char *path, const char *name, kiln__path room) {
  return kiln__format(room, "%.*s%s", (int)(basename(path) - path), path, name);
}

/* NFS, among others, cannot make a file without a name. gVisor's overlay ignores the flag. */
static bool write_new_file(prepared *item) {
  kiln__path path;
  const kiln__change *change = &item->change;
  item->fd = open(beside(change->path, ".", path), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0600);
  if (item->fd < 0 && (errno == EOPNOTSUPP || errno == EISDIR)) {
    beside(change->path, kiln__to_hex(item->name, kiln__unique()), path);
    item->fd = open(path, O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0600);
  }
  return item->fd >= 0 && kiln__write_all(item->fd, change->content) &&
         fchmod(item->fd, change->mode) == 0 && (!item->name[0] || fdatasync(item->fd) == 0);
}

/* mkdir applies the umask, and may inherit the set-group-ID bit, which chmod would clear. */
static bool make_folder(const kiln__change *change) {
  struct stat info;
  if (mkdir(change->path, change->mode) != 0 || stat(change->path, &info) != 0) return false;
  return (info.st_mode & ACCESSPERMS) == change->mode ||
         chmod(change->path, change->mode | (info.st_mode & S_ISGID)) == 0;
}

static bool prepare(prepared *item) {
  struct stat info;
  kiln__kind kind = kiln__kind_of(item->change.path, &info);
  item->is_occupied = kind != KILN__ABSENT;
  if (!may_replace(&item->change, kind, &info)) return false;
  if (item->change.kind == KILN__FOLDER) return make_folder(&item->change);
  return item->change.kind != KILN__FILE || write_new_file(item);
}

/* The old file is removed first, as a linker does. Renaming onto it would make ext4 write the new
 * file to disk at once. */
static bool commit(const prepared *item) {
  kiln__path from;
  const kiln__change *change = &item->change;
  if (item->is_occupied && unlink(change->path) != 0) return false;
  if (change->kind == KILN__LINK) return symlink(change->content.at, change->path) == 0;
  if (change->kind != KILN__FILE) return true;
  if (item->name[0]) return rename(beside(change->path, item->name, from), change->path) == 0;
  kiln__format(from, "/proc/self/fd/%d", item->fd);
  return linkat(AT_FDCWD, from, AT_FDCWD, change->path, AT_SYMLINK_FOLLOW) == 0;
}

static void release(const prepared *item, bool is_undone) {
  kiln__path path;
  if (item->fd >= 0) close(item->fd);
  if (!is_undone) return;
  if (item->name[0]) unlink(beside(item->change.path, item->name, path));
  if (item->change.kind == KILN__FOLDER && !item->is_occupied) rmdir(item->change.path);
}

/* A command that is writing the same file now must not take this one for its own. */
static void tell_other_writers(kiln__side_uses *uses, const char *name, const char *folder) {
  kiln__path above, path;
  kiln__format(above, "%s", folder[1] ? folder : "");
  for (; kiln__starts(name, "../"); name += strlen("../")) above[kiln__parent(above).size] = '\0';
  kiln__note_side_use(uses, name[0] == '/' ? name : kiln__join(path, above, name),
                      KILN__SIDE_DISCARDS);
}

static bool make_changes(kiln__store *store, kiln__reader changes, const char *folder) {
  kiln__buffer list = {0};
  kiln__side_uses uses = {.store = store};
  sigset_t all, usual;
  bool ok = true;
  kiln__format(uses.view, "%s", store->root);
  sigfillset(&all);
  sigprocmask(SIG_BLOCK, &all, &usual);
  while (ok && kiln__more(&changes)) {
    prepared item = {.change = kiln__take_change(&changes), .fd = -1};
    ok = prepare(&item);
    kiln__append(&list, &item, sizeof item);
  }
  const prepared *items = (const prepared *)list.at;
  size_t count = list.size / sizeof *items;
  ok = ok && !list.failed;
  for (size_t i = 0; ok && i < count; i++) {
    if (store->writable) tell_other_writers(&uses, items[i].change.path, folder);
    ok = commit(&items[i]);
  }
  while (count) release(&items[--count], !ok);
  sigprocmask(SIG_SETMASK, &usual, NULL);
  kiln__side_uses_free(&uses);
  kiln__buffer_free(&list);
  return ok;
}

int kiln__restore(kiln__store *store, const kiln__entry *entry, const char *folder) {
  kiln__effects effects;
  if (!load_effects(store, entry, &effects) || !make_changes(store, effects.changes, folder))
    return -1;
  int error = kiln__output_replay(effects.output) ? 0 : errno;
  return kiln__status_after_output(W_EXITCODE(effects.status, 0), error);
}
