/* Finds the changes among the paths that the tracer saw written, and encodes them. */
#include "cc/effects.h"

#include "base/clock.h"

#include <stdlib.h>

typedef struct {
  kiln__buffer *changes;
  kiln__recorder *recorder;
  const char *folder;
  double seconds;
} collector;

/* Gives a path as a change names it: relative to the command's folder where effects.h says so. */
static char *name_of(const collector *self, const char *path, kiln__path name) {
  kiln__path above, ups = "";
  const kiln__checkout *checkout = &self->recorder->checkout;
  size_t base_size = strlen(self->folder);
  if (checkout->folder && kiln__within(self->folder, checkout->folder))
    base_size = checkout->base_size;
  for (kiln__format(above, "%s", self->folder); above[0] && strlen(above) >= base_size;) {
    if (kiln__within(path, above)) return kiln__format(name, "%s%s", ups, path + strlen(above) + 1);
    above[kiln__parent(above).size] = '\0';
    kiln__format(ups, "../%s", kiln__format(name, "%s", ups));
  }
  return kiln__format(name, "%s", path);
}

static bool was_written(void *uses, const char *path, const char *name) {
  const kiln__side_use *use = kiln__map_find(&((kiln__side_uses *)uses)->paths, kiln__text(path));
  (void)name;
  return use && use->is_written;
}

/* A restored file is new, and has the time of its restoring. The file's own two times are compared,
 * since a file server's clock may differ from this machine's. */
static bool has_chosen_time(const collector *self, const struct stat *info) {
  double age = (double)(kiln__nanoseconds(info->st_ctim) - kiln__nanoseconds(info->st_mtim)) / 1e9;
  return age < 0 || age > self->seconds + 2;
}

/* A new folder inherits the set-group-ID bit, and will again when it is restored. */
static bool has_special_mode(const char *path, const kiln__stat_entry *now) {
  kiln__path parent;
  struct stat above = {0};
  if (now->kind == KILN__FOLDER) stat(kiln__join(parent, path, ".."), &above);
  return (now->info.st_mode & (S_ISUID | S_ISGID | S_ISVTX)) != (above.st_mode & S_ISGID);
}

/* Returns why what is at a path that the command has made or replaced could not be restored
 * exactly, or NULL. `old` is NULL for a path in a folder that the command made. */
static const char *find_obstacle(const collector *self, const char *path,
                                 const kiln__stat_entry *old, const kiln__stat_entry *now) {
  if (now->kind == KILN__SPECIAL || now->kind == KILN__DENIED) return "is not an ordinary file";
  if (now->kind == KILN__FOLDER && !kiln__each_in(path, was_written, self->recorder->side))
    return "has files that the command was not seen to write";
  if (now->kind != KILN__ABSENT && has_special_mode(path, now))
    return "was given a set-ID or sticky bit";
  if (now->kind != KILN__FILE) return NULL;
  if (now->info.st_nlink > 1) return "has several hard links";
  if (has_chosen_time(self, &now->info)) return "was given another time than the present";
  if ((uint64_t)now->info.st_size + self->changes->size > KILN__EFFECTS_MAX)
    return "is too large to keep";
  bool is_old_file = old && old->kind == KILN__FILE && old->info.st_ino == now->info.st_ino &&
                     kiln__ownership_of(self->recorder, path) != KILN__RENEWED;
  if (is_old_file && (now->info.st_mode & ALLPERMS) != (DEFFILEMODE & ~kiln__umask()))
    return "may have kept the mode of the file that it overwrote";
  return NULL;
}

/* A file may be huge, so it is read straight into its place. */
static bool put_change(const collector *self, const char *path, const kiln__stat_entry *now) {
  kiln__path name, target = "";
  bool has_mode = now->kind == KILN__FILE || now->kind == KILN__FOLDER;
  bool ok = now->kind != KILN__LINK || kiln__read_link(path, target);
  size_t change = kiln__open_list(self->changes);
  kiln__put_text(self->changes, name_of(self, path, name));
  kiln__put_text(self->changes, (char[]){(char)now->kind, '\0'});
  kiln__put_number(self->changes, has_mode ? now->info.st_mode & ACCESSPERMS : 0);
  size_t content = kiln__open_text(self->changes);
  kiln__append(self->changes, target, strlen(target));
  if (now->kind == KILN__FILE) ok = kiln__read_file(path, self->changes);
  kiln__close_text(self->changes, content);
  kiln__close_list(self->changes, change);
  return ok && name[0];
}

/* Adds a written path if it has changed. Returns why the result is uncacheable, or NULL. */
static const char *collect(const collector *self, const kiln__side_use *use) {
  const char *path = kiln__map_key(use).at;
  if (self->recorder->scratch && kiln__within(path, self->recorder->scratch)) return NULL;
  const kiln__stat_entry *old = kiln__map_find(&self->recorder->before.paths, kiln__text(path));
  kiln__stat_entry now = {0};
  now.kind = kiln__kind_of(path, &now.info);
  if (now.kind == KILN__ABSENT && (!old || old->kind == KILN__ABSENT)) return NULL;
  /* A file that is overwritten within one tick of the clock may keep its stat hash. */
  if (old && old->kind == now.kind && old->raw_stat_hash == kiln__hash_stat(&now.info))
    return use->is_discarded ? "was to be replaced, but looks unchanged" : NULL;
  if (kiln__ownership_of(self->recorder, path) == KILN__NOT_OWN)
    return "was edited, and not replaced";
  const char *obstacle = find_obstacle(self, path, old, &now);
  if (obstacle) return obstacle;
  if (!put_change(self, path, &now)) return "could not be read";
  if (now.kind != KILN__FOLDER && kiln__is_contested(self->recorder->side, use))
    return "was written by another build at the same time";
  return NULL;
}

void kiln__put_effects(kiln__buffer *out, int status, kiln__reader output, kiln__recorder *recorder,
                       const char *folder, double seconds) {
  collector self = {out, recorder, folder, seconds};
  kiln__put_number(out, status);
  kiln__put_list(out, output);
  size_t changes = kiln__open_list(out);
  kiln__side_use **uses = (kiln__side_use **)kiln__map_sorted(&recorder->side->paths);
  for (kiln__side_use **each = uses; each && *each && !recorder->uncacheable_reason[0]; each++) {
    const char *complaint = (*each)->is_written ? collect(&self, *each) : NULL;
    if (complaint) kiln__mark_uncacheable(recorder, kiln__map_key(*each).at, complaint);
  }
  kiln__close_list(out, changes);
  if (!uses || recorder->side->failed || out->failed)
    kiln__mark_uncacheable(recorder, "the recorder", "ran out of memory");
  free(uses);
}

kiln__change kiln__take_change(kiln__reader *changes) {
  kiln__reader in = kiln__take_list(changes);
  kiln__change change = {.path = kiln__take_text(&in)};
  change.kind = (kiln__kind)kiln__take_text(&in)[0];
  change.mode = (mode_t)kiln__take_count(&in) & ACCESSPERMS;
  change.content = kiln__take_bytes(&in);
  bool is_known = change.kind == KILN__FILE || change.kind == KILN__LINK ||
                  change.kind == KILN__FOLDER || change.kind == KILN__ABSENT;
  changes->bad |= in.bad || !is_known;
  return change;
}

bool kiln__effects_read(kiln__bytes bytes, kiln__effects *effects) {
  kiln__reader in = kiln__read(bytes);
  uint64_t status = kiln__take_count(&in);
  effects->status = (int)status;
  effects->output = kiln__take_list(&in);
  effects->changes = kiln__take_list(&in);
  kiln__reader changes = effects->changes;
  while (kiln__more(&changes) && !changes.bad) kiln__take_change(&changes);
  return !in.bad && !changes.bad && status <= UINT8_MAX;
}
