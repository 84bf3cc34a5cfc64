/* The job process: decides which attempts to make, and whether their result may be cached. */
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

/* How many times a job is retried after its scratch folder, or some staged files, disappeared. */
enum { LOST_FOLDERS_MAX = 10, LOST_FILES_MAX = 2 };

typedef struct {
  kiln__store store;
  kiln__job job;
  kiln__watchdog watchdog;
  kiln__tracing tracing;
  bool resists_tracing; /* This job cannot be traced, although other jobs can. */
  int supervisor, shortcut_supervisor;
  double start;
  unsigned lost_folders, lost_files, eviction_round;
  kiln__check_result first_check; /* what the plan's check gave before the lookup */
  kiln__buffer reply;             /* It stays empty until the job has a final result. */
} job_process;

static kiln__bytes look_up(job_process *self, kiln__digest key, kiln__buffer *room) {
  kiln__snapshot snapshot = {.store = &self->store};
  kiln__query query = {.fingerprint = self->first_check.fingerprint};
  kiln__bytes record = kiln__job_lookup(&self->job, self->tracing, &snapshot, key, query, room);
  kiln__snapshot_clear(&snapshot);
  return record;
}

static void set_reply(job_process *self, kiln__reply reply) {
  reply.untraceable = self->tracing == KILN__UNTRACEABLE && !self->resists_tracing;
  reply.finished = kiln__now();
  reply.repairs = self->store.repairs;
  kiln__reply_write(&self->reply, &reply);
}

/* ---- Deciding whether a result may be cached ---- */

/* A job with no steps reads nothing, and the key of a remote job covers all that it is given. */
static bool has_nothing_to_trace(const kiln__job *job) {
  return !kiln__more(&job->spec.steps) || job->remote_jobs;
}

static bool needs_check(const job_process *self) {
  return self->job.keep && kiln__has_check(&self->job) && !has_nothing_to_trace(&self->job) &&
         !kiln__is_traced(&self->job, self->tracing);
}

/* Runs the check again, because the steps may have seen an edit that came after its first run. */
static void repeat_check(job_process *self, kiln__recorder *recorder) {
  kiln__check_result after = self->first_check;
  if (!after.uncacheable_reason[0] && !recorder->uncacheable_reason[0])
    after = kiln__run_check(&self->store, &self->job, &self->watchdog);
  if (after.uncacheable_reason[0])
    kiln__mark_uncacheable(recorder, "its steps were not traced, and", after.uncacheable_reason);
  else if (!kiln__same(after.fingerprint, self->first_check.fingerprint))
    kiln__mark_uncacheable(recorder, "its inputs",
                           "changed during the build, or depend on the time");
}

/* A plan seldom declares everything that its steps use. So its declarations are trusted only if the
 * user has turned tracing off, and never in place of a check. */
static void judge_untraced(job_process *self, kiln__attempt *attempt) {
  kiln__recorder *recorder = &attempt->recorder;
  if (needs_check(self))
    repeat_check(self, recorder);
  else if (self->resists_tracing)
    kiln__mark_uncacheable(recorder, "its steps",
                           "use ptrace or a privileged program, and so cannot be traced");
  else if (self->job.watch)
    kiln__mark_uncacheable(recorder, "its steps",
                           "cannot be traced here (see kiln doctor), and its plan has no check");
  else if (!attempt->declares)
    kiln__mark_uncacheable(recorder, "its plan", "declares no inputs, and tracing is off");
}

/* Completes the attempt's manifest, and returns its source or KILN__UNCACHED. An untraced failure
 * is never cached, as its cause may be a file that no depfile got to name. */
static kiln__dependency_source conclude(job_process *self, kiln__attempt *attempt) {
  bool knows_all_inputs = attempt->traced || has_nothing_to_trace(attempt->job);
  bool would_repeat =
      attempt->status == KILN__BUILT || (attempt->status == KILN__STEP_FAILED && attempt->traced);
  if (!attempt->job->keep) kiln__mark_uncacheable(&attempt->recorder, "caching", "was turned off");
  if (!would_repeat) return KILN__UNCACHED;
  if (!knows_all_inputs) judge_untraced(self, attempt);
  if (!kiln__recorder_finish(&attempt->recorder, &attempt->manifest)) {
    if (attempt->status == KILN__BUILT)
      kiln__format(attempt->reason, "%s", attempt->recorder.uncacheable_reason);
    return KILN__UNCACHED;
  }
  return knows_all_inputs ? KILN__TRACED : KILN__DECLARED;
}

/* ---- Publishing ---- */

static void mask(kiln__buffer *log, const char *secret) {
  size_t size = strlen(secret);
  if (!size || !log->size) return;
  char *end = log->at + log->size;
  char *found = memmem(log->at, log->size, secret, size);
  while (found) {
    memset(found, '*', size);
    found = memmem(found + size, (size_t)(end - found) - size, secret, size);
  }
}

/* Overwrites the values of the secret variables wherever a step has printed them. */
static void hide_secrets(kiln__buffer *log, kiln__reader secrets) {
  while (kiln__more(&secrets)) {
    const char *equals = strchr(kiln__take_text(&secrets), '=');
    if (equals) mask(log, equals + 1);
  }
}

/* Puts the ids of an entry's manifests: the attempt's own, and then its prerequisite's. */
static void list_manifests(const kiln__attempt *attempt, kiln__buffer *ids) {
  kiln__put_digest(ids, kiln__manifest_id(kiln__view(&attempt->manifest)));
  if (!attempt->first) return;
  kiln__bytes inherited = kiln__rest(attempt->first->inputs);
  kiln__append(ids, inherited.at, inherited.size);
}

/* Makes the attempt's outputs read-only, and describes them as an entry. */
static kiln__entry make_entry(const job_process *self, const kiln__attempt *attempt,
                              kiln__dependency_source source, kiln__bytes manifest_ids) {
  uint64_t output_bytes = kiln__make_read_only(&self->store, attempt->kept);
  kiln__entry entry = {.id.key = self->job.key,
                       .status = attempt->status,
                       .source = source,
                       .inputs = kiln__read(manifest_ids),
                       .outputs = kiln__read(kiln__view(&attempt->outputs)),
                       .bytes = output_bytes + attempt->log.size + self->job.summary.size,
                       .seconds = kiln__now() - self->start,
                       .created = (double)kiln__clock(CLOCK_REALTIME) / 1e9,
                       .step = attempt->step,
                       .reason = attempt->reason,
                       .log = kiln__view(&attempt->log),
                       .backend = self->job.backend,
                       .name = self->job.name,
                       .revision = KILN__REVISION,
                       .fingerprint = self->first_check.fingerprint};
  entry.id.variant = kiln__variant_of(&entry);
  return entry;
}

/* A stored summary ends with the steps. Adding them here spares sending them twice. */
static void store_summary(job_process *self) {
  kiln__buffer summary = {0};
  kiln__append(&summary, self->job.summary.at, self->job.summary.size);
  kiln__append(&summary, self->job.spec.steps.at, kiln__rest(self->job.spec.steps).size);
  if (!summary.failed)
    kiln__store_put(&self->store, KILN__SUMMARIES, self->job.key, kiln__view(&summary));
  kiln__buffer_free(&summary);
}

/* Returns true if the store failed the attempt, by being deleted or full, and a retry may succeed.
 * If the disk is full, this evicts entries to make room. */
static bool prepare_retry(job_process *self, const kiln__attempt *attempt) {
  if (self->watchdog.progress.interrupted) return false;
  if (kiln__attempt_lost_folder(attempt)) {
    self->lost_folders++;
    return self->lost_folders <= LOST_FOLDERS_MAX;
  }
  /* The cache may be half deleted. Or the steps removed the files, and will do so every time. */
  if (attempt->lost_files && self->lost_files < LOST_FILES_MAX) {
    self->lost_files++;
    return true;
  }
  if (attempt->shortage)
    return kiln__make_room(&self->store, attempt->shortage, &self->eviction_round);
  bool has_failed = attempt->status == KILN__STEP_FAILED || attempt->status == KILN__FAILED;
  if (!has_failed || !attempt->recorder.uncacheable_reason[0]) return false;
  return kiln__make_room_in_case(&self->store);
}

static void finish(job_process *self, const kiln__attempt *attempt, const kiln__entry *entry) {
  kiln__buffer record = {0};
  if (entry->source != KILN__UNCACHED) store_summary(self);
  kiln__keep_within(&self->store, self->job.bounds);
  kiln__entry_write(&record, entry);
  set_reply(self, (kiln__reply){
                      .record = kiln__view(&record), .compiled = true, .memory = attempt->memory});
  kiln__buffer_free(&record);
}

/* Lists a build that was not cached, so that the user can ask why, unless caching is off. */
static void list_if_uncached(job_process *self, const kiln__entry *entry) {
  if (!self->job.keep || entry->source != KILN__UNCACHED || entry->status != KILN__BUILT) return;
  if (!kiln__begin(&self->store, KILN__WRITE)) return;
  kiln__timeline_add(&self->store.index, entry);
  kiln__end(&self->store);
}

/* Stores the attempt's result and sets the reply. If the result could not be stored but a retry may
 * succeed, the reply stays empty. */
static void publish(job_process *self, kiln__attempt *attempt) {
  kiln__buffer manifest_ids = {0};
  hide_secrets(&attempt->log, self->job.secrets);
  kiln__dependency_source source = conclude(self, attempt);
  list_manifests(attempt, &manifest_ids);
  if (manifest_ids.failed) source = KILN__UNCACHED;
  kiln__entry entry = make_entry(self, attempt, source, kiln__view(&manifest_ids));
  bool is_stored = attempt->kept[0] && kiln__publish(&self->store, &entry, attempt->kept,
                                                     kiln__view(&attempt->manifest));
  if (is_stored) {
    list_if_uncached(self, &entry);
    finish(self, attempt, &entry);
  } else {
    attempt->shortage = errno;
    kiln__attempt_fail(attempt, KILN__FAILED, "cannot store the result: %s", strerror(errno));
    entry.status = attempt->status;
    entry.outputs = kiln__read(kiln__text(""));
    if (!prepare_retry(self, attempt)) finish(self, attempt, &entry);
  }
  kiln__buffer_free(&manifest_ids);
}

/* ---- Choosing what to run ---- */

/* Makes one attempt, at the job's own spec or at its shortcut. A shortcut's failure is never
 * reported, because only the plan's own steps define the result. */
static void try_spec(job_process *self, const kiln__build_spec *spec, const kiln__entry *first) {
  bool is_shortcut = spec == &self->job.shortcut;
  kiln__attempt attempt = {.store = &self->store,
                           .job = &self->job,
                           .watchdog = &self->watchdog,
                           .supervisor = is_shortcut ? self->shortcut_supervisor : self->supervisor,
                           .traced = kiln__is_traced(&self->job, self->tracing),
                           .first = first};
  kiln__attempt_run(&attempt, *spec);
  self->resists_tracing |= attempt.resists_tracing;
  if (attempt.untraceable) {
    self->tracing = KILN__UNTRACEABLE;
  } else if (!self->watchdog.cancelled) {
    bool will_retry = prepare_retry(self, &attempt);
    if (!will_retry && (attempt.status == KILN__BUILT || !is_shortcut)) publish(self, &attempt);
  }
  kiln__attempt_free(&attempt);
}

/* The runner builds the shortcut's prerequisite as a separate job, so here it is only looked up. */
static void try_shortcut(job_process *self, kiln__buffer *room) {
  kiln__entry first;
  if (!kiln__takes_shortcut(&self->job, self->tracing)) return;
  if (!self->job.needs_first) {
    try_spec(self, &self->job.shortcut, NULL);
    return;
  }
  kiln__bytes record = look_up(self, self->job.first_key, room);
  if (kiln__entry_read(record, &first) && first.status == KILN__BUILT)
    try_spec(self, &self->job.shortcut, &first);
}

/* Leaves the reply empty if the job is cancelled, finds tracing impossible, or is to be retried. */
static void find_or_build(job_process *self) {
  kiln__buffer room = {0};
  kiln__tracing tracing = self->tracing;
  if (needs_check(self))
    self->first_check = kiln__run_check(&self->store, &self->job, &self->watchdog);
  kiln__bytes record = look_up(self, self->job.key, &room);
  if (record.size)
    set_reply(self, (kiln__reply){.record = record});
  else if (self->job.lookup_only)
    kiln__reply_failure(&self->reply, &self->job, KILN__FAILED, "it is not in the cache");
  else
    try_shortcut(self, &room);
  if (!self->reply.size && tracing == self->tracing) try_spec(self, &self->job.spec, NULL);
  kiln__buffer_free(&room);
}

static void run_job(job_process *self, const char *folder, const char *helper,
                    kiln__slot_lease lease) {
  kiln__path reason;
  if (!kiln__watchdog_start(&self->watchdog, lease, self->job.timeout) ||
      !kiln__store_open(&self->store, folder, helper) || !self->store.writable) {
    kiln__format(reason, "cannot start a job in %s: %s", folder, strerror(errno));
    kiln__reply_failure(&self->reply, &self->job, KILN__FAILED, reason);
    return;
  }
  while (!self->reply.size && !self->reply.failed && !self->watchdog.cancelled) find_or_build(self);
}

/* Asks for SIGTERM when the runner dies. Returns false if the runner has died already. */
static bool tie_to_runner(void) {
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  return poll(&(struct pollfd){.fd = STDOUT_FILENO}, 1, 0) <= 0;
}

/* Keeps the steps from inheriting a descriptor. Returns the descriptor, or -1 if it is closed. */
static int take_over(int fd) {
  return fcntl(fd, F_SETFD, FD_CLOEXEC) == 0 ? fd : -1;
}

int kiln__job_main(const char *folder, const char *helper, unsigned slot, kiln__tracing tracing) {
  static job_process self; /* It is static because the watchdog's thread outlives this function. */
  static kiln__buffer message;
  self.supervisor = take_over(KILN__SUPERVISOR_FD);
  self.shortcut_supervisor = take_over(KILN__SHORTCUT_SUPERVISOR_FD);
  kiln__slot_lease lease = {.fd = slot ? take_over(KILN__SLOT_LEASE_FD) : -1, .slot = slot};
  if (!tie_to_runner() || !kiln__read_all(STDIN_FILENO, &message)) return EXIT_FAILURE;
  if (!kiln__job_read(kiln__view(&message), &self.job)) return EXIT_FAILURE;
  if (!freopen("/dev/null", "r", stdin)) return EXIT_FAILURE;
  self.tracing = tracing;
  self.start = kiln__now();
  run_job(&self, folder, helper, lease);
  kiln__store_close(&self.store);
  /* A stopped runner may leave the reply unread, so the lease is released first. Its descriptor is
   * replaced rather than closed, because the watchdog still writes heartbeats to that number. */
  if (lease.fd >= 0) dup2(STDIN_FILENO, lease.fd);
  return kiln__write_all(STDOUT_FILENO, kiln__view(&self.reply)) ? EXIT_SUCCESS : EXIT_FAILURE;
}
