/* Finds side outputs by scanning the view, and adds what the tracer saw. */
#include "runner/side_outputs.h"

#include <errno.h>
#include <stdlib.h>

enum { LEVEL_SIZE = sizeof KILN__VIEW_LEVEL - 1 };

typedef struct {
  kiln__side_run run;
  const kiln__side_uses *uses;
  kiln__buffer files, sought, strays;
  kiln__buffer links; /* the name and the resolved target of each link in the view */
  char *culprit;
} packer;

bool kiln__make_view(kiln__side_uses *uses, kiln__path work) {
  kiln__path above;
  kiln__format(uses->view, "%s", work);
  for (int i = 0; i < KILN__VIEW_DEPTH; i++) {
    kiln__format(above, "%s", work);
    if (mkdir(kiln__format(work, "%s" KILN__VIEW_LEVEL, above), 0700) != 0) return false;
  }
  return true;
}

/* Gives a path in the view as it is reached from the work folder. */
static const char *relative_name(const packer *self, const char *path, kiln__path name) {
  static const char UPS[] = "../../../../../../../../";
  _Static_assert(sizeof UPS - 1 == 3 * (size_t)KILN__VIEW_DEPTH, "one for each level");
  const char *rest = path + strlen(self->uses->view);
  int ups = KILN__VIEW_DEPTH;
  for (; ups && kiln__starts(rest, KILN__VIEW_LEVEL "/"); ups--) rest += LEVEL_SIZE;
  return kiln__format(name, "%.*s%s", 3 * ups, UPS, rest + (rest[0] == '/'));
}

static bool is_within_any(const char *name, kiln__reader names) {
  while (kiln__more(&names))
    if (kiln__within(name, kiln__take_text(&names))) return true;
  return false;
}

/* Whether a name in the view is the plan's own, or kiln's, and so stands for no file of the
 * caller's. */
static bool is_reserved(const packer *self, const char *name) {
  const kiln__job *job = self->run.job;
  for (kiln__reader staged = self->run.staged; kiln__more(&staged);) {
    kiln__reader file = kiln__take_list(&staged);
    if (kiln__within(name, kiln__take_text(&file))) return true;
  }
  return kiln__equal(name, "kiln-not-kept") || is_within_any(name, job->outputs) ||
         is_within_any(name, job->side.except);
}

/* Adds a regular file. Of a file that the steps have only extended, it adds the new part. */
static bool add_file(packer *self, const char *path, const char *name, const struct stat *info) {
  const kiln__side_use *use = kiln__map_find(&self->uses->paths, kiln__text(path));
  bool is_appended = use && use->is_extended && use->old_size <= info->st_size;
  kiln__buffer content = {0};
  kiln__path how;
  bool ok = kiln__read_file(path, &content);
  size_t skipped = is_appended && (size_t)use->old_size <= content.size ? (size_t)use->old_size : 0;
  size_t file = kiln__open_list(&self->files);
  kiln__put_text(&self->files, name);
  kiln__put_text(&self->files, kiln__format(how, "%s%s%s%s", is_appended ? "a" : "",
                                            info->st_mode & S_IXUSR ? "x" : "",
                                            kiln__within(path, self->uses->view) ? "" : "i",
                                            use && use->is_probed ? "p" : ""));
  kiln__put_bytes(&self->files,
                  (kiln__bytes){content.at ? content.at + skipped : "", content.size - skipped});
  kiln__close_list(&self->files, file);
  if (!ok) kiln__format(self->culprit, "%s", name);
  kiln__buffer_free(&content);
  return ok;
}

/* Links are not followed, as they lead to the caller's files or to another entry's. */
static bool scan(void *context, const char *path, const char *base_name) {
  packer *self = context;
  kiln__path name, target;
  struct stat info;
  (void)base_name;
  if (lstat(path, &info) != 0) return true;
  if (kiln__within(self->run.work, path)) return kiln__each_in(path, scan, self);
  if (is_reserved(self, relative_name(self, path, name))) return true;
  if (S_ISDIR(info.st_mode)) return kiln__each_in(path, scan, self);
  if (S_ISLNK(info.st_mode) && realpath(path, target)) {
    kiln__put_text(&self->links, name);
    kiln__put_text(&self->links, target);
  }
  return !S_ISREG(info.st_mode) || add_file(self, path, name, &info);
}

/* A file behind one of the view's links is named as the steps reached it, so that a bundle can put
 * it in another folder. */
static const char *name_of_outer(const packer *self, const char *path, kiln__path name) {
  for (kiln__reader links = kiln__read(kiln__view(&self->links)); kiln__more(&links);) {
    const char *link = kiln__take_text(&links);
    const char *target = kiln__take_text(&links);
    if (kiln__within(path, target)) return kiln__format(name, "%s%s", link, path + strlen(target));
  }
  return path;
}

/* Whether what a file holds after a write depends on what it held before. */
static bool builds_on_old_content(const kiln__side_use *use) {
  return use->is_written && !use->is_discarded && !use->is_extended;
}

/* Adds a file that a step has written in place, unless it is gone again. */
static bool add_outer_file(packer *self, const kiln__side_use *use) {
  const char *path = kiln__map_key(use).at;
  kiln__path name;
  struct stat info;
  if (lstat(path, &info) != 0 || !S_ISREG(info.st_mode)) return true;
  if (builds_on_old_content(use)) {
    if (kiln__hash_stat(&info) != use->old_stat_hash)
      kiln__mark_uncacheable(self->run.recorder, path, "was edited by a step, and not replaced");
    return true;
  }
  bool ok = add_file(self, path, name_of_outer(self, path, name), &info);
  if (kiln__is_contested(self->uses, use))
    kiln__mark_uncacheable(self->run.recorder, path,
                           "was written by another build at the same time");
  return ok;
}

static bool add_use(packer *self, const kiln__side_use *use) {
  const char *path = kiln__map_key(use).at;
  kiln__path name;
  if (!kiln__within(path, self->uses->view)) return add_outer_file(self, use);
  if (is_reserved(self, relative_name(self, path, name))) return true;
  struct stat info;
  bool is_edited = builds_on_old_content(use) && kiln__kind_of(path, &info) == KILN__FILE;
  if (use->is_stray && !use->is_written)
    kiln__put_text(&self->strays, name);
  else if (!use->is_written || use->is_read || is_edited)
    kiln__put_text(&self->sought, name);
  return true;
}

/* The uses are sorted, so that equal results have equal digests. */
static bool add_uses(packer *self) {
  void **uses = kiln__map_sorted(&self->uses->paths);
  bool ok = uses && !self->uses->failed;
  if (!ok) errno = ENOMEM;
  for (void **each = uses; ok && *each; each++) ok = add_use(self, *each);
  free(uses);
  return ok;
}

static void move_list(kiln__buffer *side, kiln__buffer *items) {
  kiln__put_list(side, kiln__read(kiln__view(items)));
  side->failed |= items->failed;
  kiln__buffer_free(items);
}

bool kiln__pack_side_outputs(kiln__side_run run, kiln__buffer *side, kiln__path culprit) {
  packer self = {.run = run, .uses = run.recorder->side, .culprit = culprit};
  kiln__format(culprit, "the side outputs");
  bool ok = kiln__each_in(self.uses->view, scan, &self) && add_uses(&self);
  bool has_news = !run.traced || self.files.size || self.sought.size || self.strays.size;
  kiln__put_text(side, run.traced ? "watched" : "");
  move_list(side, &self.files);
  move_list(side, &self.sought);
  move_list(side, &self.strays);
  side->failed |= self.links.failed;
  kiln__buffer_free(&self.links);
  if (!has_news) side->size = 0;
  if (side->failed) errno = ENOMEM;
  return ok && !side->failed;
}
