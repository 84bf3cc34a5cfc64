#include "runner/attempt.h"

#include "deps/declared.h"
#include "runner/steps.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

bool kiln__attempt_fail(kiln__attempt *attempt, kiln__status status, const char *format, ...) {
  va_list args;
  if (attempt->status != KILN__BUILT) return false;
  attempt->status = status;
  va_start(args, format);
  vsnprintf(attempt->reason, sizeof attempt->reason, format, args);
  va_end(args);
  return false;
}

bool kiln__attempt_time_out(kiln__attempt *attempt, const char *subject) {
  return kiln__attempt_fail(attempt, KILN__TIMED_OUT, "%s did not finish within %g s", subject,
                            attempt->job->timeout);
}

static bool cannot(kiln__attempt *attempt, const char *action, const char *name) {
  if (errno == ECANCELED) return kiln__attempt_time_out(attempt, "keeping its outputs");
  if (attempt->status == KILN__BUILT) attempt->shortage = errno;
  return kiln__attempt_fail(attempt, KILN__FAILED, "cannot %s %s: %s", action, name,
                            strerror(errno));
}

static bool make_folders(kiln__attempt *attempt) {
  kiln__path scratch, path;
  kiln__hex name;
  if (!kiln__scratch(attempt->store, scratch)) return cannot(attempt, "make", "a scratch folder");
  kiln__join(attempt->folder, scratch, kiln__to_hex(name, kiln__unique()));
  return (kiln__store_mkdir(attempt->store, attempt->folder) &&
          mkdir(kiln__join(attempt->work, attempt->folder, "work"), 0700) == 0 &&
          mkdir(kiln__join(path, attempt->folder, "home"), 0700) == 0) ||
         cannot(attempt, "make", "a scratch folder");
}

static const char *origin_of(const kiln__job *job, kiln__digest digest) {
  for (kiln__reader origins = job->origins; kiln__more(&origins);) {
    kiln__reader origin = kiln__take_list(&origins);
    if (kiln__same(kiln__take_digest(&origin), digest)) return kiln__take_text(&origin);
  }
  return "";
}

/* The key names the file by its digest, so the copy must have it. */
static bool stage_copy(kiln__attempt *attempt, const char *path, const char *name,
                       kiln__digest digest) {
  kiln__digest found;
  if (!kiln__copy_tree(origin_of(attempt->job, digest), path))
    return cannot(attempt, "stage", name);
  return (kiln__hash_tree(path, &found) && kiln__same(found, digest)) ||
         kiln__attempt_fail(
             attempt, KILN__FAILED,
             "the artifact staged as %s is damaged: run kiln cache verify, and build it again",
             name);
}

static bool stage_file(kiln__attempt *attempt, const char *folder, kiln__reader file) {
  kiln__path path;
  const char *name = kiln__take_text(&file);
  kiln__bytes text = kiln__take_bytes(&file);
  if (strchr(name, '/')) kiln__make_parents(kiln__join(path, folder, name), 0777);
  kiln__join(path, folder, name);
  if (kiln__more(&file)) return stage_copy(attempt, path, name, kiln__take_digest(&file));
  return kiln__write_file(path, text) || cannot(attempt, "write", name);
}

static bool stage(kiln__attempt *attempt, const char *folder, kiln__reader files) {
  while (kiln__more(&files))
    if (!stage_file(attempt, folder, kiln__take_list(&files))) return false;
  return true;
}

/* Linked, not copied: what a shortcut builds on is large, and only read. */
static bool link_first(kiln__attempt *attempt) {
  kiln__path folder, target, link;
  kiln__entry_folder(attempt->store, attempt->first->id, folder);
  for (kiln__reader outputs = attempt->first->outputs; kiln__more(&outputs);) {
    kiln__reader output = kiln__take_list(&outputs);
    const char *name = kiln__take_text(&output);
    if (!kiln__make_parents(kiln__join(link, attempt->work, name), 0777) ||
        symlink(kiln__join(target, folder, name), link) != 0)
      return cannot(attempt, "stage", name);
  }
  kiln__append(&attempt->log, attempt->first->log.at, attempt->first->log.size);
  return true;
}

static bool list_output(kiln__attempt *attempt, const char *name) {
  kiln__path path;
  kiln__digest digest;
  if (!kiln__hash_tree(kiln__join(path, attempt->kept, name), &digest))
    return cannot(attempt, "read", name);
  size_t output = kiln__open_list(&attempt->outputs);
  kiln__put_text(&attempt->outputs, name);
  kiln__put_digest(&attempt->outputs, digest);
  kiln__close_list(&attempt->outputs, output);
  return true;
}

/* Whatever might be, or hold, a link to the user's own files is an input, and is copied. */
static bool copy_output(kiln__attempt *attempt, const char *name, const char *from,
                        const char *to) {
  const atomic_bool *interrupted = &attempt->minder->progress.interrupted;
  kiln__declare_tree(&attempt->recorder, from, interrupted);
  if (kiln__make_parents(to, 0777) && kiln__copy_tree_unless(interrupted, from, to)) return true;
  if (errno != ELOOP) return cannot(attempt, "keep", name);
  return kiln__attempt_fail(attempt, KILN__FAILED, "the output %s holds a cycle of links", name);
}

static bool keep_output(kiln__attempt *attempt, const char *name) {
  kiln__path from, to;
  struct stat info;
  if (lstat(kiln__join(from, attempt->work, name), &info) != 0)
    return kiln__attempt_fail(attempt, KILN__FAILED, "the steps did not write the output %s", name);
  kiln__join(to, attempt->kept, name);
  bool is_plain = S_ISREG(info.st_mode) && info.st_nlink == 1 && !strchr(name, '/');
  if (is_plain && rename(from, to) != 0) return cannot(attempt, "keep", name);
  return (is_plain || copy_output(attempt, name, from, to)) && list_output(attempt, name);
}

static bool start_keeping(kiln__attempt *attempt) {
  attempt->outputs.size = 0;
  kiln__remove_tree(kiln__join(attempt->kept, attempt->folder, "kept"));
  return kiln__store_mkdir(attempt->store, attempt->kept) || cannot(attempt, "keep", "the outputs");
}

static bool keep_outputs(kiln__attempt *attempt) {
  bool ok = start_keeping(attempt);
  for (kiln__reader outputs = attempt->job->outputs; ok && kiln__more(&outputs);)
    ok = keep_output(attempt, kiln__take_text(&outputs));
  return ok;
}

/* With these, the command in a failure's report can be run again. */
static bool keep_staged(kiln__attempt *attempt, kiln__reader files) {
  bool ok = start_keeping(attempt) && stage(attempt, attempt->kept, files);
  while (ok && kiln__more(&files)) {
    kiln__reader file = kiln__take_list(&files);
    ok = list_output(attempt, kiln__take_text(&file));
  }
  return ok;
}

/* A step that knows its result would not repeat says so in a file, whose first line is the reason.
 */
static void heed_objection(kiln__attempt *attempt) {
  kiln__buffer text = {0};
  kiln__path path;
  if (!kiln__read_file(kiln__join(path, attempt->work, "kiln-not-kept"), &text)) return;
  kiln__append(&text, "", 1);
  int size = text.failed ? 0 : (int)strcspn(text.at, "\n");
  kiln__path reason;
  kiln__format(reason, "%.*s", size < 1000 ? size : 1000, kiln__view(&text).at);
  if (!attempt->recorder.uncacheable_reason[0])
    kiln__format(attempt->recorder.uncacheable_reason, "%s",
                 size ? reason : "a step asked for that");
  kiln__buffer_free(&text);
}

static bool are_still_staged(const kiln__attempt *attempt, kiln__reader files) {
  kiln__path path;
  while (kiln__more(&files)) {
    kiln__reader file = kiln__take_list(&files);
    if (access(kiln__join(path, attempt->work, kiln__take_text(&file)), F_OK) != 0) return false;
  }
  return access(attempt->work, F_OK) == 0;
}

void kiln__attempt_run(kiln__attempt *attempt, kiln__recipe recipe) {
  attempt->worker = recipe.worker;
  attempt->recorder.before.store = attempt->store;
  attempt->recorder.search_path = attempt->job->search_path;
  if (attempt->traced) attempt->recorder.time_macros = attempt->job->time_macros;
  if (!make_folders(attempt)) return;
  attempt->recorder.scratch = attempt->folder;
  bool ok = stage(attempt, attempt->work, recipe.files) &&
            (!attempt->first || link_first(attempt)) && kiln__run_steps(attempt, recipe.steps) &&
            keep_outputs(attempt);
  heed_objection(attempt);
  attempt->lost_files = !ok && attempt->step && !are_still_staged(attempt, recipe.files);
  if (!ok && !keep_staged(attempt, recipe.files)) attempt->kept[0] = '\0';
}

/* A store that has been made again gives this process another scratch folder. */
bool kiln__attempt_is_uprooted(const kiln__attempt *attempt) {
  kiln__path scratch;
  if (!kiln__scratch(attempt->store, scratch)) return errno == ENOENT;
  if (attempt->shortage == ENOSPC || attempt->shortage == EDQUOT) return false;
  return !kiln__within(attempt->folder, scratch) || access(attempt->folder, F_OK) != 0;
}

void kiln__attempt_free(kiln__attempt *attempt) {
  kiln__remove_tree(attempt->folder);
  kiln__recorder_free(&attempt->recorder);
  kiln__buffer_free(&attempt->log);
  kiln__buffer_free(&attempt->manifest);
  kiln__buffer_free(&attempt->outputs);
}
