#include "runner/job.h"

#include "base/clock.h"
#include "deps/manifest.h"
#include "runner/attempt.h"
#include "runner/check.h"
#include "store/publish.h"
#include "store/room.h"
#include "store/timeline.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

enum { UPROOTINGS_MAX = 10, LOSSES_MAX = 2 };

typedef struct {
  kiln__store store;
  kiln__job job;
  kiln__minder minder;
  kiln__tracing tracing;
  bool resists_tracing; /* Only this job cannot be watched. */
  int keeper_line, shortcut_keeper_line;
  double start;
  unsigned uprootings, losses, eviction_round;
  kiln__finding before; /* what the plan's check gave before the lookup */
  kiln__buffer answer;
} work;

static kiln__bytes look_up(work *self, kiln__digest key, kiln__buffer *room) {
  kiln__snapshot snapshot = {.store = &self->store};
  kiln__query query = {.fingerprint = self->before.fingerprint};
  kiln__bytes record = kiln__job_lookup(&self->job, self->tracing, &snapshot, key, query, room);
  kiln__snapshot_clear(&snapshot);
  return record;
}

static void answer(work *self, kiln__answer result) {
  result.untraceable = self->tracing == KILN__UNTRACEABLE && !self->resists_tracing;
  result.finished = kiln__now();
  result.repairs = self->store.repairs;
  kiln__answer_write(&self->answer, &result);
}

static void hide_secrets(kiln__buffer *log, kiln__reader secrets) {
  while (log->size && kiln__more(&secrets)) {
    const char *value = strchrnul(kiln__take_text(&secrets), '=');
    size_t size = *value ? strlen(++value) : 0;
    for (char *at = log->at;
         size && (at = memmem(at, (size_t)(log->at + log->size - at), value, size)); at += size)
      memset(at, '*', size);
  }
}

static bool has_nothing_to_watch(const kiln__job *job) {
  return !kiln__more(&job->recipe.steps) || job->elsewhere;
}

static bool needs_check(const work *self) {
  return self->job.keep && kiln__has_check(&self->job) && !has_nothing_to_watch(&self->job) &&
         !kiln__is_traced(&self->job, self->tracing);
}

/* The check is run again, since the steps may have seen a change that came after its first run. */
static void confirm_check(work *self, kiln__recorder *recorder) {
  kiln__finding after = self->before;
  if (!after.uncacheable_reason[0] && !recorder->uncacheable_reason[0])
    after = kiln__run_check(&self->store, &self->job, &self->minder);
  if (after.uncacheable_reason[0])
    kiln__mark_uncacheable(recorder, "its steps were not watched, and", after.uncacheable_reason);
  else if (!kiln__same(after.fingerprint, self->before.fingerprint))
    kiln__mark_uncacheable(recorder, "its inputs",
                           "changed during the build, or depend on the time");
}

/* What a plan declares is seldom all that its steps use. So that is trusted only where the user has
 * turned watching off, and never in place of a check. */
static void judge_unwatched(work *self, kiln__attempt *attempt) {
  if (needs_check(self))
    confirm_check(self, &attempt->recorder);
  else if (self->resists_tracing)
    kiln__mark_uncacheable(&attempt->recorder, "its steps",
                           "use ptrace or a privileged program, and so cannot be watched");
  else if (self->job.watch)
    kiln__mark_uncacheable(&attempt->recorder, "its steps",
                           "cannot be watched here (see kiln doctor), and its plan has no check");
  else if (!attempt->declares)
    kiln__mark_uncacheable(&attempt->recorder, "its plan",
                           "declares no inputs, and watching is off");
}

/* An unwatched refusal may be about a file that no depfile got to name. */
static kiln__dependency_source conclude(work *self, kiln__attempt *attempt) {
  bool is_seen = attempt->traced || has_nothing_to_watch(attempt->job);
  bool repeats =
      attempt->status == KILN__BUILT || (attempt->status == KILN__STEP_FAILED && attempt->traced);
  if (!attempt->job->keep) kiln__mark_uncacheable(&attempt->recorder, "caching", "was turned off");
  if (!repeats) return KILN__UNCACHED;
  if (!is_seen) judge_unwatched(self, attempt);
  if (!kiln__conclude(&attempt->recorder, &attempt->manifest)) {
    if (attempt->status == KILN__BUILT)
      kiln__format(attempt->reason, "%s", attempt->recorder.uncacheable_reason);
    return KILN__UNCACHED;
  }
  return is_seen ? KILN__TRACED : KILN__DECLARED;
}

static void list_inputs(const kiln__attempt *attempt, kiln__bytes manifest, kiln__buffer *inputs) {
  kiln__put_digest(inputs, kiln__manifest_id(manifest));
  if (!attempt->first) return;
  kiln__bytes inherited = kiln__rest(attempt->first->inputs);
  kiln__append(inputs, inherited.at, inherited.size);
}

static kiln__entry describe(const work *self, const kiln__attempt *attempt,
                            kiln__dependency_source source, kiln__bytes inputs) {
  kiln__entry entry = {.id.key = self->job.key,
                       .status = attempt->status,
                       .source = source,
                       .inputs = kiln__read(inputs),
                       .outputs = kiln__read(kiln__view(&attempt->outputs)),
                       .bytes = kiln__make_read_only(&self->store, attempt->kept) +
                                attempt->log.size + self->job.summary.size,
                       .seconds = kiln__now() - self->start,
                       .created = (double)kiln__clock(CLOCK_REALTIME) / 1e9,
                       .step = attempt->step,
                       .reason = attempt->reason,
                       .log = kiln__view(&attempt->log),
                       .backend = self->job.backend,
                       .name = self->job.name,
                       .revision = KILN__REVISION,
                       .fingerprint = self->before.fingerprint};
  entry.id.variant = kiln__variant_of(&entry);
  return entry;
}

/* The steps follow the host's summary, which spares sending them twice. */
static void keep_summary(work *self) {
  kiln__buffer summary = {0};
  kiln__append(&summary, self->job.summary.at, self->job.summary.size);
  kiln__append(&summary, self->job.recipe.steps.at, kiln__rest(self->job.recipe.steps).size);
  if (!summary.failed)
    kiln__store_put(&self->store, KILN__SUMMARIES, self->job.key, kiln__view(&summary));
  kiln__buffer_free(&summary);
}

/* Whether the store has let an attempt down, by being deleted or full, and may now do better. */
static bool deserves_another_try(work *self, const kiln__attempt *attempt) {
  if (self->minder.progress.interrupted) return false;
  if (kiln__attempt_is_uprooted(attempt)) return self->uprootings++ < UPROOTINGS_MAX;
  /* A deletion may be only half done. Or the steps removed the files, and will do so again. */
  if (attempt->lost_files && self->losses++ < LOSSES_MAX) return true;
  if (attempt->shortage)
    return kiln__make_room(&self->store, attempt->shortage, &self->eviction_round);
  bool has_failed = attempt->status == KILN__STEP_FAILED || attempt->status == KILN__FAILED;
  return has_failed && attempt->recorder.uncacheable_reason[0] &&
         kiln__make_room_in_case(&self->store);
}

static void finish(work *self, const kiln__attempt *attempt, const kiln__entry *entry) {
  kiln__buffer record = {0};
  if (entry->source != KILN__UNCACHED) keep_summary(self);
  kiln__keep_within(&self->store, self->job.bounds);
  kiln__entry_write(&record, entry);
  answer(self,
         (kiln__answer){.entry = kiln__view(&record), .compiled = true, .memory = attempt->memory});
  kiln__buffer_free(&record);
}

/* The user will want to ask why it was not kept, unless caching is off. */
static void list_if_not_kept(work *self, const kiln__entry *entry) {
  if (!self->job.keep || entry->source != KILN__UNCACHED || entry->status != KILN__BUILT) return;
  if (!kiln__begin(&self->store, KILN__WRITE)) return;
  kiln__timeline_add(&self->store.index, entry);
  kiln__end(&self->store);
}

/* Leaves no answer if the result could not be stored, but another try may be. */
static void publish(work *self, kiln__attempt *attempt) {
  kiln__buffer inputs = {0};
  hide_secrets(&attempt->log, self->job.secrets);
  kiln__dependency_source source = conclude(self, attempt);
  list_inputs(attempt, kiln__view(&attempt->manifest), &inputs);
  kiln__entry entry =
      describe(self, attempt, inputs.failed ? KILN__UNCACHED : source, kiln__view(&inputs));
  bool is_stored = attempt->kept[0] && kiln__publish(&self->store, &entry, attempt->kept,
                                                     kiln__view(&attempt->manifest));
  if (!is_stored) {
    attempt->shortage = errno;
    kiln__attempt_fail(attempt, KILN__FAILED, "cannot store the result: %s", strerror(errno));
    entry.status = attempt->status;
    entry.outputs = kiln__read(kiln__text(""));
  }
  if (is_stored) list_if_not_kept(self, &entry);
  if (is_stored || !deserves_another_try(self, attempt)) finish(self, attempt, &entry);
  kiln__buffer_free(&inputs);
}

/* A shortcut's failure is not reported, as only the plan's own steps speak for it. */
static void try_recipe(work *self, kiln__recipe recipe, const kiln__entry *first,
                       bool is_shortcut) {
  kiln__attempt attempt = {.store = &self->store,
                           .job = &self->job,
                           .minder = &self->minder,
                           .keeper_line =
                               is_shortcut ? self->shortcut_keeper_line : self->keeper_line,
                           .traced = kiln__is_traced(&self->job, self->tracing),
                           .first = first};
  kiln__attempt_run(&attempt, recipe);
  self->resists_tracing |= attempt.resists_tracing;
  if (attempt.untraceable)
    self->tracing = KILN__UNTRACEABLE;
  else if (!self->minder.cancelled && !deserves_another_try(self, &attempt) &&
           (attempt.status == KILN__BUILT || !is_shortcut))
    publish(self, &attempt);
  kiln__attempt_free(&attempt);
}

static void try_shortcut(work *self, kiln__buffer *room) {
  kiln__entry first;
  if (!kiln__takes_shortcut(&self->job, self->tracing)) return;
  if (!self->job.needs_first)
    try_recipe(self, self->job.shortcut, NULL, true);
  else if (kiln__entry_read(look_up(self, self->job.first_key, room), &first) &&
           first.status == KILN__BUILT)
    try_recipe(self, self->job.shortcut, &first, true);
}

/* Leaves no answer if it is cancelled, finds that watching is impossible, or is to try again. */
static void find_or_build(work *self) {
  kiln__buffer room = {0};
  kiln__tracing tracing = self->tracing;
  if (needs_check(self)) self->before = kiln__run_check(&self->store, &self->job, &self->minder);
  kiln__bytes record = look_up(self, self->job.key, &room);
  if (record.size)
    answer(self, (kiln__answer){.entry = record});
  else if (self->job.only_looks)
    kiln__answer_failure(&self->answer, &self->job, KILN__FAILED, "it is not in the cache");
  else
    try_shortcut(self, &room);
  if (!self->answer.size && tracing == self->tracing)
    try_recipe(self, self->job.recipe, NULL, false);
  kiln__buffer_free(&room);
}

static void serve(work *self, const char *folder, const char *helper, kiln__ticket ticket) {
  kiln__path reason;
  if (!kiln__minder_start(&self->minder, ticket, self->job.timeout) ||
      !kiln__store_open(&self->store, folder, helper) || !self->store.writable) {
    kiln__format(reason, "cannot start a job in %s: %s", folder, strerror(errno));
    kiln__answer_failure(&self->answer, &self->job, KILN__FAILED, reason);
    return;
  }

  while (!self->answer.size && !self->answer.failed && !self->minder.cancelled) find_or_build(self);
}

/* Returns false if the runner died too early to send the signal. */
static bool tie_to_runner(void) {
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  return poll(&(struct pollfd){.fd = STDOUT_FILENO}, 1, 0) <= 0;
}

/* Keeps an inherited descriptor from the steps. Returns -1 if there is none. */
static int take_over(int fd) {
  return fcntl(fd, F_SETFD, FD_CLOEXEC) == 0 ? fd : -1;
}

int kiln__job_main(const char *folder, const char *helper, unsigned slot, kiln__tracing tracing) {
  static work self; /* The minder's thread outlives this function. */
  static kiln__buffer message;
  self.keeper_line = take_over(KILN__KEEPER_FD);
  self.shortcut_keeper_line = take_over(KILN__SHORTCUT_KEEPER_FD);
  bool has_ticket = slot && take_over(KILN__TICKET_FD) >= 0;
  if (!tie_to_runner() || !kiln__read_all(STDIN_FILENO, &message) ||
      !kiln__job_read(kiln__view(&message), &self.job) || !freopen("/dev/null", "r", stdin))
    return EXIT_FAILURE;
  self.tracing = tracing;
  self.start = kiln__now();
  serve(&self, folder, helper, (kiln__ticket){has_ticket ? KILN__TICKET_FD : -1, slot});
  kiln__store_close(&self.store);
  /* A stopped runner may leave the answer unread, so the ticket goes first. Its number is kept
   * taken, as the minder still writes to it. */
  if (has_ticket) dup2(STDIN_FILENO, KILN__TICKET_FD);
  return kiln__write_all(STDOUT_FILENO, kiln__view(&self.answer)) ? EXIT_SUCCESS : EXIT_FAILURE;
}
