/* The job process: decides which attempts to make, and whether their result may be cached. */
#include "runner/job.h"

#include "base/clock.h"
#include "deps/manifest.h"
#include "runner/attempt.h"
#include "runner/check.h"
#include "runner/packets.h"
#include "store/publish.h"
#include "store/room.h"
#include "store/timeline.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

/* How many times a job is retried after its scratch folder, or some staged files, disappeared. */
enum { LOST_FOLDERS_MAX = 10, LOST_FILES_MAX = 2 };
/* How many times a unit is run without the members that its log has blamed. */
enum { UNIT_RERUNS_MAX = 3 };

/* What the process knows about its current assignment. */
typedef struct {
  kiln__store *store;
  kiln__job job;
  kiln__watchdog *watchdog;
  kiln__tracing tracing;
  bool resists_tracing; /* This job cannot be traced, although other jobs can. */
  int supervisor, shortcut_supervisor;
  double start;
  uint64_t group_size; /* how many jobs share the unit, if `job` is being built from one */
  unsigned lost_folders, lost_files, eviction_round;
  kiln__check_result first_check; /* what the plan's check gave before the lookup */
  kiln__buffer reply;             /* It stays empty until the job has a final result. */
  kiln__path last_folder; /* a scratch folder to remove once the reply has been sent, or "" */
} job_process;

static kiln__bytes look_up(job_process *self, kiln__digest key, kiln__buffer *room) {
  kiln__snapshot snapshot = {.store = self->store};
  kiln__query query = {.fingerprint = self->first_check.fingerprint};
  kiln__bytes record = kiln__job_lookup(&self->job, self->tracing, &snapshot, key, query, room);
  kiln__snapshot_clear(&snapshot);
  return record;
}

static void set_reply(job_process *self, kiln__reply reply) {
  reply.untraceable = self->tracing == KILN__UNTRACEABLE && !self->resists_tracing;
  reply.finished = kiln__now();
  reply.repairs = self->store->repairs;
  reply.group_size = self->group_size;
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
    after = kiln__run_check(self->store, &self->job, self->watchdog);
  if (after.uncacheable_reason[0])
    kiln__mark_uncacheable(recorder, "its steps were not traced, and", after.uncacheable_reason);
  else if (!kiln__same(after.fingerprint, self->first_check.fingerprint))
    kiln__mark_uncacheable(recorder, "its inputs",
                           "changed during the build, or depend on the time");
}

/* Whether each step ran in a worker that has reported all the step's inputs. A prerequisite's
 * may only have been declared. */
static bool is_reported(const kiln__attempt *attempt) {
  if (attempt->first) return false;
  return attempt->worker_reports && !attempt->has_silent_step && !attempt->report_gap[0];
}

/* A plan seldom declares everything that its steps use. So its declarations are trusted only if the
 * user has turned tracing off, and never in place of a check. */
static void judge_untraced(job_process *self, kiln__attempt *attempt) {
  kiln__recorder *recorder = &attempt->recorder;
  bool trusts_declarations = !self->job.watch && attempt->declares && !needs_check(self);
  if (attempt->report_gap[0] && !trusts_declarations)
    kiln__mark_uncacheable(recorder, "its steps were not traced, and its worker",
                           attempt->report_gap);
  else if (needs_check(self))
    repeat_check(self, recorder);
  else if (is_reported(attempt))
    return;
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

static void mask(kiln__buffer *log, kiln__bytes original, const char *secret) {
  size_t size = strlen(secret);
  if (!size || !original.size) return;
  const char *end = original.at + original.size;
  const char *found = memmem(original.at, original.size, secret, size);
  while (found) {
    memset(log->at + (found - original.at), '*', size);
    found = memmem(found + size, (size_t)(end - found) - size, secret, size);
  }
}

/* Overwrites the values of the secret variables wherever a step has printed them. They are sought
 * in a copy, because one may be part of another. */
static void hide_secrets(kiln__buffer *log, kiln__reader secrets) {
  kiln__buffer original = {0};
  if (kiln__more(&secrets)) kiln__append(&original, log->at, log->size);
  if (original.failed) log->size = 0;
  while (kiln__more(&secrets)) {
    const char *equals = strchr(kiln__take_text(&secrets), '=');
    if (equals) mask(log, kiln__view(&original), equals + 1);
  }
  kiln__buffer_free(&original);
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
  uint64_t output_bytes = kiln__make_read_only(self->store, attempt->kept);
  kiln__entry entry = {.id.key = self->job.key,
                       .status = attempt->status,
                       .source = source,
                       .inputs = kiln__read(manifest_ids),
                       .outputs = kiln__read(kiln__view(&attempt->outputs)),
                       .bytes = output_bytes + attempt->log.size + self->job.summary.size,
                       .seconds = kiln__now() - self->start,
                       .created = kiln__time_of_day(),
                       .step = attempt->step,
                       .reason = attempt->reason,
                       .log = kiln__view(&attempt->log),
                       .backend = self->job.backend,
                       .name = self->job.name,
                       .revision = KILN__REVISION,
                       .fingerprint = self->first_check.fingerprint};
  if (source == KILN__DECLARED && is_reported(attempt) && !needs_check(self))
    entry.fingerprint = KILN__REPORTED;
  entry.id.variant = kiln__variant_of(&entry);
  return entry;
}

/* A stored summary ends with the steps. Adding them here spares sending them twice. */
static void store_summary(job_process *self) {
  kiln__buffer summary = {0};
  kiln__append(&summary, self->job.summary.at, self->job.summary.size);
  kiln__append(&summary, self->job.spec.steps.at, kiln__rest(self->job.spec.steps).size);
  if (!summary.failed)
    kiln__store_put(self->store, KILN__SUMMARIES, self->job.key, kiln__view(&summary));
  kiln__buffer_free(&summary);
}

/* Returns true if the store failed the attempt, by being deleted or full, and a retry may succeed.
 * If the disk is full, this evicts entries to make room. */
static bool prepare_retry(job_process *self, const kiln__attempt *attempt) {
  if (self->watchdog->progress.interrupted) return false;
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
    return kiln__make_room(self->store, attempt->shortage, &self->eviction_round);
  bool has_failed = attempt->status == KILN__STEP_FAILED || attempt->status == KILN__FAILED;
  if (!has_failed || !attempt->recorder.uncacheable_reason[0]) return false;
  return kiln__make_room_in_case(self->store);
}

static void finish(job_process *self, const kiln__attempt *attempt, const kiln__entry *entry) {
  kiln__buffer record = {0};
  if (entry->source != KILN__UNCACHED) store_summary(self);
  kiln__keep_within(self->store, self->job.bounds);
  kiln__entry_write(&record, entry);
  set_reply(self, (kiln__reply){.record = kiln__view(&record),
                                .compiled = true,
                                .memory = attempt->memory,
                                .first_seconds = attempt->first ? attempt->first->seconds : 0});
  kiln__buffer_free(&record);
}

/* Lists a build that was not cached, so that the user can ask why, unless caching is off. */
static void list_if_uncached(job_process *self, const kiln__entry *entry) {
  if (!self->job.keep || entry->source != KILN__UNCACHED || entry->status != KILN__BUILT) return;
  if (!kiln__begin(self->store, KILN__WRITE)) return;
  kiln__timeline_add(&self->store->index, entry);
  kiln__end(self->store);
}

/* Stores the attempt's result and sets the reply. If the result could not be stored but a retry may
 * succeed, the reply stays empty. */
static void publish(job_process *self, kiln__attempt *attempt, kiln__dependency_source source) {
  kiln__buffer manifest_ids = {0};
  hide_secrets(&attempt->log, self->job.secrets);
  list_manifests(attempt, &manifest_ids);
  if (manifest_ids.failed) source = KILN__UNCACHED;
  kiln__entry entry = make_entry(self, attempt, source, kiln__view(&manifest_ids));
  bool is_stored = attempt->kept[0] && kiln__publish(self->store, &entry, attempt->kept,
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

/* Returns an attempt that has not run yet, at the job's shortcut or at any other spec. */
static kiln__attempt new_attempt(job_process *self, bool is_shortcut, const kiln__entry *first) {
  return (kiln__attempt){.store = self->store,
                         .job = &self->job,
                         .watchdog = self->watchdog,
                         .supervisor = is_shortcut ? self->shortcut_supervisor : self->supervisor,
                         .traced = kiln__is_traced(&self->job, self->tracing),
                         .first = first};
}

/* Makes one attempt, at the job's own spec or at its shortcut. Only the plan's own steps define the
 * result, so a shortcut's failure is not reported unless they are known to fail alike. */
static void try_spec(job_process *self, const kiln__build_spec *spec, const kiln__entry *first) {
  bool is_shortcut = spec == &self->job.shortcut;
  kiln__attempt attempt = new_attempt(self, is_shortcut, first);
  kiln__attempt_run(&attempt, *spec);
  self->resists_tracing |= attempt.resists_tracing;
  if (attempt.untraceable) {
    self->tracing = KILN__UNTRACEABLE;
  } else if (!self->watchdog->cancelled) {
    bool will_retry = prepare_retry(self, &attempt);
    bool is_result = !is_shortcut || attempt.status == KILN__BUILT ||
                     (attempt.status == KILN__STEP_FAILED && self->job.fails_alike);
    if (!will_retry && is_result) publish(self, &attempt, conclude(self, &attempt));
  }
  if (self->reply.size && attempt.status == KILN__BUILT)
    kiln__attempt_leave_folder(&attempt, self->last_folder);
  kiln__attempt_free(&attempt);
}

/* Says whether the job has a shortcut that it can take now. The runner builds a shortcut's
 * prerequisite as a separate job, so here that is only looked up, and read into `first`. */
static bool prepare_shortcut(job_process *self, kiln__entry *first, kiln__buffer *room) {
  if (!kiln__takes_shortcut(&self->job, self->tracing)) return false;
  if (!self->job.needs_first) return true;
  kiln__bytes record = look_up(self, self->job.first_key, room);
  return kiln__entry_read(record, first) && first->status == KILN__BUILT;
}

static void try_shortcut(job_process *self, kiln__buffer *room) {
  kiln__entry first;
  if (prepare_shortcut(self, &first, room))
    try_spec(self, &self->job.shortcut, self->job.needs_first ? &first : NULL);
}

/* Leaves the reply empty if the job is cancelled, finds tracing impossible, or is to be retried. */
static void find_or_build(job_process *self) {
  kiln__buffer room = {0};
  kiln__tracing tracing = self->tracing;
  if (needs_check(self))
    self->first_check = kiln__run_check(self->store, &self->job, self->watchdog);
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

/* ---- Groups ---- */

typedef struct {
  kiln__job job;
  kiln__member_outputs kept;
  bool is_left_out; /* The job is to be built alone. */
} member_job;

typedef struct {
  member_job *members;
  size_t count;
  size_t remaining; /* how many members have not been left out */
} job_group;

static void leave_out(job_group *group, member_job *member) {
  member->is_left_out = true;
  group->remaining--;
}

/* Another process may have built a member before this one got its build lock. */
static void leave_out_hits(job_process *self, job_group *group) {
  kiln__snapshot snapshot = {.store = self->store};
  kiln__buffer room = {0};
  kiln__query query = {.ignores_outputs = true};
  for (member_job *each = group->members; each < group->members + group->count; each++)
    if (kiln__job_lookup(&each->job, self->tracing, &snapshot, each->job.key, query, &room).size)
      leave_out(group, each);
  kiln__buffer_free(&room);
  kiln__snapshot_clear(&snapshot);
}

/* Leaves out the members that a unit's log names, and says whether there were any. */
static bool leave_out_blamed(job_group *group, const kiln__buffer *log) {
  size_t before = group->remaining;
  for (member_job *each = group->members; each < group->members + group->count; each++) {
    const char *name = each->job.group.name;
    if (!each->is_left_out && log->size && memmem(log->at, log->size, name, strlen(name)))
      leave_out(group, each);
  }
  return group->remaining < before;
}

/* Appends the remaining members' files to a list of files, and then the file of their texts. */
static void put_members_files(const job_group *group, kiln__buffer *files) {
  kiln__buffer texts = {0};
  for (const member_job *each = group->members; each < group->members + group->count; each++) {
    if (each->is_left_out) continue;
    kiln__bytes own = kiln__rest(each->job.group.spec.files);
    kiln__append(files, own.at, own.size);
    kiln__append(&texts, each->job.group.text.at, each->job.group.text.size);
  }
  size_t file = kiln__open_list(files);
  kiln__put_text(files, "kiln-members");
  kiln__put_bytes(files, kiln__view(&texts));
  kiln__close_list(files, file);
  files->failed |= texts.failed;
  kiln__buffer_free(&texts);
}

static void attempt_unit(kiln__attempt *attempt, kiln__build_spec spec, const job_group *group) {
  kiln__buffer files = {0};
  kiln__append(&files, spec.files.at, kiln__rest(spec.files).size);
  put_members_files(group, &files);
  spec.files = kiln__read(kiln__view(&files));
  if (files.failed)
    kiln__attempt_fail(attempt, KILN__FAILED, "cannot stage a group: %s", strerror(ENOMEM));
  else
    kiln__attempt_run(attempt, spec);
  kiln__buffer_free(&files);
}

/* Runs the unit until it succeeds and blames nobody. Returns false if that cannot be had, or if the
 * result could not be cached. Otherwise the caller frees `unit`. */
static bool build_unit(job_process *self, job_group *group, kiln__attempt *unit, kiln__entry *first,
                       kiln__buffer *room) {
  bool takes_shortcut = prepare_shortcut(self, first, room);
  for (int reruns = 0; reruns <= UNIT_RERUNS_MAX && group->remaining > 1; reruns++) {
    bool needs_first = takes_shortcut && self->job.needs_first;
    *unit = new_attempt(self, takes_shortcut, needs_first ? first : NULL);
    attempt_unit(unit, takes_shortcut ? self->job.shortcut : self->job.spec, group);
    bool has_blamed = leave_out_blamed(group, &unit->log);
    bool is_cacheable = unit->traced && !unit->recorder.uncacheable_reason[0];
    if (!has_blamed && unit->status == KILN__BUILT && is_cacheable) return true;
    kiln__attempt_free(unit);
    if (self->watchdog->progress.interrupted || (!has_blamed && !takes_shortcut)) return false;
    if (!has_blamed) takes_shortcut = false;
  }
  return false;
}

/* Runs each member's steps, and returns whether their results can be cached. */
static bool build_members(job_process *self, job_group *group, kiln__attempt *unit) {
  for (member_job *each = group->members; each < group->members + group->count; each++) {
    if (self->watchdog->progress.interrupted || unit->recorder.uncacheable_reason[0]) return false;
    if (!each->is_left_out && !kiln__attempt_run_member(unit, &each->job, &each->kept))
      leave_out(group, each);
  }
  return conclude(self, unit) == KILN__TRACED;
}

/* Publishes the unit's attempt with a member's outputs in place of its own. The reply stays empty
 * if the store fails. */
static void publish_member(job_process *self, const kiln__attempt *unit, const member_job *member) {
  kiln__attempt attempt = *unit;
  self->job = member->job;
  attempt.outputs = member->kept.outputs;
  kiln__format(attempt.kept, "%s", member->kept.folder);
  publish(self, &attempt, KILN__TRACED);
  if (attempt.status != KILN__BUILT) self->reply.size = 0;
}

static void publish_members(job_process *self, const job_group *group, const kiln__attempt *unit) {
  kiln__buffer replies = {0};
  double share_of_time = (kiln__now() - self->start) / (double)group->remaining;
  for (const member_job *each = group->members; each < group->members + group->count; each++) {
    self->start = kiln__now() - share_of_time;
    if (!each->is_left_out) publish_member(self, unit, each);
    kiln__put_bytes(&replies, kiln__view(&self->reply));
    kiln__buffer_free(&self->reply);
  }
  self->reply = replies;
}

/* Builds a group whose unit is self->job, and writes the members' replies to self->reply. */
static void build_group(job_process *self, job_group *group) {
  kiln__attempt unit;
  kiln__entry first;
  kiln__buffer room = {0};
  leave_out_hits(self, group);
  if (build_unit(self, group, &unit, &first, &room)) {
    self->group_size = group->remaining;
    if (build_members(self, group, &unit)) publish_members(self, group, &unit);
    kiln__attempt_leave_folder(&unit, self->last_folder);
    kiln__attempt_free(&unit);
  }
  for (member_job *each = group->members; each < group->members + group->count; each++)
    kiln__buffer_free(&each->kept.outputs);
  kiln__buffer_free(&room);
}

/* Reads the members' jobs, and their unit. Returns false if any is malformed. */
static bool read_group(kiln__bytes message, job_group *group, kiln__job *unit) {
  kiln__buffer members = {0};
  bool ok = true;
  for (kiln__reader in = kiln__read(message); ok && kiln__more(&in);) {
    member_job member = {0};
    ok = kiln__job_read(kiln__take_bytes(&in), &member.job) && member.job.group.unit.size;
    kiln__append(&members, &member, sizeof member);
  }
  group->members = (member_job *)members.at;
  group->count = group->remaining = members.size / sizeof(member_job);
  if (!ok || members.failed || !group->count) return false;
  return kiln__job_read(group->members[0].job.group.unit, unit);
}

/* ---- The process ---- */

static void run_job(job_process *self) {
  while (!self->reply.size && !self->reply.failed && !self->watchdog->cancelled)
    find_or_build(self);
}

static void close_if_open(int fd) {
  if (fd >= 0) close(fd);
}

/* Waits for the runner's next assignment. Returns false if there will be none. A descriptor that
 * was not sent is -1. */
static bool receive(const kiln__watchdog *watchdog, kiln__assignment *assignment,
                    int fds[KILN__ASSIGNED_FDS], kiln__buffer *message) {
  enum { RUNNER, SIGNALS, SOURCES };
  struct pollfd sources[SOURCES] = {
      [RUNNER] = {KILN__JOB_SOCKET, POLLIN, 0}, [SIGNALS] = {watchdog->signals, POLLIN, 0}};
  int sent[KILN__PACKET_FDS_MAX] = {-1, -1, -1};
  if (TEMP_FAILURE_RETRY(poll(sources, SOURCES, -1)) < 0 || sources[SIGNALS].revents) return false;
  if (kiln__receive_packet(KILN__JOB_SOCKET, assignment, sizeof *assignment, sent) < 0)
    return false;
  for (int i = 0, next = 0; i < KILN__ASSIGNED_FDS; i++)
    fds[i] = assignment->sent_fds & (1U << i) ? sent[next++] : -1;
  if (!kiln__reserve(message, assignment->size)) return false;
  while (message->size < assignment->size) {
    size_t rest = assignment->size - message->size;
    ssize_t size = TEMP_FAILURE_RETRY(read(KILN__JOB_SOCKET, message->at + message->size, rest));
    if (size <= 0) return false;
    message->size += (size_t)size;
  }
  return true;
}

static bool send_to_runner(kiln__result header, kiln__bytes body) {
  kiln__buffer whole = {0};
  header.size = body.size;
  kiln__append(&whole, &header, sizeof header);
  kiln__append(&whole, body.at, body.size);
  bool is_sent = !whole.failed && kiln__write_all(KILN__JOB_SOCKET, kiln__view(&whole));
  kiln__buffer_free(&whole);
  return is_sent;
}

static bool send_result(const kiln__buffer *reply, bool is_last) {
  kiln__bytes body = reply->failed ? kiln__text("") : kiln__view(reply);
  return send_to_runner((kiln__result){.is_last = is_last}, body);
}

static void send_note(kiln__bytes note) {
  send_to_runner((kiln__result){.is_note = true}, note);
}

/* Builds what a message asks for, and leaves the reply in self->reply. `failure` says why the
 * process cannot build anything, or is "". Returns false if the message is malformed. */
static bool handle(job_process *self, kiln__bytes message, bool is_group, kiln__slot_lease lease,
                   const char *failure) {
  job_group group = {0};
  bool is_read =
      is_group ? read_group(message, &group, &self->job) : kiln__job_read(message, &self->job);
  kiln__watchdog_begin_job(self->watchdog, lease, is_read ? self->job.timeout : INFINITY,
                           is_read && self->job.verbose ? send_note : NULL);
  self->store->repairs = 0;
  self->start = kiln__now();
  if (is_read && failure[0] && !is_group)
    kiln__reply_failure(&self->reply, &self->job, KILN__FAILED, failure);
  else if (is_read && !failure[0] && is_group)
    build_group(self, &group);
  else if (is_read && !failure[0])
    run_job(self);
  /* A stopped runner may leave the reply unread, so the lease is released first. */
  kiln__watchdog_end_job(self->watchdog);
  close_if_open(self->supervisor);
  close_if_open(self->shortcut_supervisor);
  free(group.members);
  return is_read;
}

/* Takes one assignment, and returns whether the process can take another. An interruption cannot be
 * undone, so it is the end of the process. */
static bool take_assignment(kiln__store *store, kiln__watchdog *watchdog, const char *failure) {
  kiln__assignment assignment;
  int fds[KILN__ASSIGNED_FDS];
  kiln__buffer message = {0};
  bool goes_on = receive(watchdog, &assignment, fds, &message);
  if (goes_on) {
    job_process self = {.store = store,
                        .watchdog = watchdog,
                        .tracing = assignment.tracing,
                        .supervisor = fds[KILN__SUPERVISOR_FD],
                        .shortcut_supervisor = fds[KILN__SHORTCUT_SUPERVISOR_FD]};
    kiln__slot_lease lease = {.fd = fds[KILN__SLOT_LEASE_FD], .slot = assignment.slot};
    bool is_read = handle(&self, kiln__view(&message), assignment.is_group, lease, failure);
    bool is_last = !is_read || failure[0] || watchdog->progress.interrupted;
    goes_on = send_result(&self.reply, is_last) && !is_last;
    if (self.last_folder[0]) kiln__remove_tree(self.last_folder);
    kiln__buffer_free(&self.reply);
  }
  kiln__buffer_free(&message);
  return goes_on;
}

/* Asks for SIGTERM when the runner dies. Returns false if the runner has died already. */
static bool tie_to_runner(void) {
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  return poll(&(struct pollfd){.fd = KILN__JOB_SOCKET}, 1, 0) <= 0;
}

int kiln__job_main(const char *folder, const char *helper) {
  static kiln__store store;
  static kiln__watchdog watchdog; /* Its thread outlives this function. */
  kiln__path failure = "";
  if (fcntl(KILN__JOB_SOCKET, F_SETFD, FD_CLOEXEC) != 0 || !tie_to_runner()) return EXIT_FAILURE;
  bool is_open = kiln__watchdog_start(&watchdog) && kiln__store_open(&store, folder, helper);
  if (!is_open || !store.writable)
    kiln__format(failure, "cannot start a job in %s: %s", folder, strerror(errno));
  while (take_assignment(&store, &watchdog, failure)) continue;
  if (is_open) kiln__store_close(&store);
  return EXIT_SUCCESS;
}
