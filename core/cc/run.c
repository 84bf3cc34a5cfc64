/* Runs a command of kiln-cc, and publishes its result. The main thread traces the command, while a
 * second thread relays its output. */
#include "cc/run.h"

#include "base/clock.h"
#include "deps/manifest.h"
#include "store/publish.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static const double HEARTBEAT_SECONDS = 0.2;
/* The holder of the reservation gets the next slot, so only that waiter need poll often. */
static const double NEXT_POLL_SECONDS = 0.001;
static const double OTHERS_POLL_SECONDS = 0.01;

bool kiln__wait_for_slot(kiln__store *store, unsigned width, kiln__digest key,
                         kiln__slot_lease *lease) {
  static kiln__slots slots;
  slots.store = store;
  for (bool has_waited = false;; has_waited = true) {
    kiln__grant grant = kiln__lease_slot(&slots, width, key, lease);
    if (grant == KILN__GRANTED) return has_waited;
    if (grant == KILN__KEY_LOCKED) kiln__drop_reservation(&slots);
    kiln__sleep(slots.has_reservation ? NEXT_POLL_SECONDS : OTHERS_POLL_SECONDS);
  }
}

/* ---- Running ---- */

static bool is_free(const kiln__run_in_place *run, int fd) {
  for (kiln__reader list = run->free_descriptors; kiln__more(&list);)
    if (kiln__take_count(&list) == (uint64_t)fd) return true;
  return false;
}

static bool note_if_inherited(void *context, const char *path, const char *name) {
  kiln__run_in_place *run = context;
  int fd = (int)strtol(name, NULL, 10);
  (void)path;
  if (fd == STDOUT_FILENO || fd == STDERR_FILENO || fcntl(fd, F_GETFD) != 0) return true;
  kiln__append(&run->descriptors, &fd, sizeof fd);
  if (!is_free(run, fd)) kiln__inherit(&run->in_place.inherited, fd);
  return true;
}

static void release_slot(kiln__slot_lease *lease) {
  if (lease->fd >= 0) close(lease->fd);
  lease->fd = -1;
}

/* A command that reads a pipe gives up its slot, which the pipe's writer may be waiting for. A
 * command that writes to a full pipe blocks this thread, and other processes then ignore its slot
 * for lack of a heartbeat. */
static void *relay(void *context) {
  kiln__run_in_place *run = context;
  while (kiln__output_relay(&run->output, HEARTBEAT_SECONDS) && !run->has_ended) {
    if (run->in_place.inherited.is_used) release_slot(run->lease);
    kiln__heartbeat(*run->lease);
  }
  return NULL;
}

static bool set_up(kiln__run_in_place *run) {
  kiln__recorder *recorder = &run->recorder;
  recorder->in_place = &run->in_place;
  recorder->side = &run->side;
  run->side.store = recorder->before.store;
  /* Nothing in the store is an output, so it serves as the view that this command lacks. */
  kiln__format(run->side.view, "%s", recorder->before.store->root);
  if (!realpath(run->temporary, run->in_place.temporary))
    kiln__format(run->in_place.temporary, "%s", run->temporary);
  return kiln__each_in("/proc/self/fd", note_if_inherited, run) &&
         kiln__output_open(&run->output) && pthread_create(&run->thread, NULL, relay, run) == 0;
}

/* The caller could run the command again, but would repeat what it has printed. */
static void start_again_untraced(kiln__run_in_place *run, kiln__command *command) {
  kiln__finish(&run->process);
  kiln__output_rewind(&run->output);
  run->in_place.inherited.is_used = true; /* No use will be seen from now on. */
  command->traced = false;
  kiln__follow_command(&run->process, command, &run->recorder, &run->proxy->progress);
  run->process.outcome.resists_tracing = true;
}

static kiln__outcome trace(kiln__run_in_place *run) {
  kiln__command command = {
      .argv = run->argv,
      .env = run->env,
      .folder = ".",
      .streams = {STDIN_FILENO, run->output.streams[0], run->output.streams[1]},
      .stream_count = 3,
      .traced = true,
      .inherited = &run->in_place.inherited,
      .signal_mask = &run->proxy->signal_mask};
  kiln__follow_command(&run->process, &command, &run->recorder, &run->proxy->progress);
  if (run->process.outcome.untraceable && run->process.outcome.resists_tracing &&
      !run->output.is_held)
    start_again_untraced(run, &command);
  kiln__outcome outcome = run->process.outcome;
  run->lingers =
      !outcome.untraceable && kiln__follow_descendants(&run->process, &run->recorder, false);
  if (!run->lingers) outcome = kiln__finish(&run->process);
  run->has_ended = true;
  kiln__output_close_streams(&run->output);
  pthread_join(run->thread, NULL);
  kiln__output_relay(&run->output, 0);
  return outcome;
}

/* Returns why a command that has run would not do the same again, as far as its end shows. */
static const char *complaint_about(const kiln__run_in_place *run, kiln__outcome outcome) {
  bool has_crashed = WIFSIGNALED(outcome.status) || outcome.crash;
  if (has_crashed || (outcome.status && outcome.signal) || kiln__was_signalled(run->proxy))
    return "met a signal";
  if (run->lingers) return "left a process running";
  if (run->output.error) return "printed what could not be passed on";
  return run->output.copy.failed ? "printed too much to keep" : NULL;
}

void kiln__run_command(kiln__run_in_place *run) {
  kiln__recorder *recorder = &run->recorder;
  double start = kiln__now();
  kiln__outcome outcome = set_up(run) ? trace(run) : (kiln__outcome){.untraceable = true};
  run->seconds = kiln__now() - start;
  run->has_run = !outcome.untraceable && !outcome.error;
  if (outcome.resists_tracing)
    kiln__format(recorder->uncacheable_reason, "the command uses ptrace or a privileged program");
  else if (outcome.untraceable)
    kiln__format(recorder->uncacheable_reason, "commands cannot be traced here (see kiln doctor)");
  else if (outcome.error)
    kiln__format(recorder->uncacheable_reason, "the command could not be started");
  if (!run->has_run) return;
  run->status = kiln__status_after_output(outcome.status, run->output.error);
  if (!run->output.is_held) kiln__set_status(run->proxy, run->status);
  const char *complaint = complaint_about(run, outcome);
  if (complaint) kiln__mark_uncacheable(recorder, "the command", complaint);
  if (run->status) kiln__note_failure(recorder, recorder);
  kiln__reader output = kiln__read(kiln__view(&run->output.copy));
  kiln__put_effects(&run->effects, WEXITSTATUS(run->status), output, recorder, run->folder,
                    run->seconds);
}

/* ---- Publishing ---- */

/* Writes the effects to a new folder, and lists them as its one output. */
static bool keep_effects(const kiln__run_in_place *run, kiln__path folder, kiln__buffer *outputs) {
  kiln__store *store = run->recorder.before.store;
  kiln__bytes effects = kiln__view(&run->effects);
  kiln__path path;
  size_t output = kiln__open_list(outputs);
  kiln__put_text(outputs, KILN__EFFECTS);
  kiln__put_digest(outputs, kiln__hash(effects));
  kiln__close_list(outputs, output);
  return !outputs->failed && kiln__scratch(store, folder) &&
         kiln__write_file(kiln__join(path, folder, KILN__EFFECTS), effects);
}

static bool store_entry(kiln__run_in_place *run, kiln__entry entry, kiln__bytes manifest,
                        kiln__buffer *record) {
  kiln__store *store = run->recorder.before.store;
  kiln__buffer outputs = {0}, ids = {0};
  kiln__path folder;
  kiln__put_digest(&ids, kiln__manifest_id(manifest));
  bool ok = !ids.failed && keep_effects(run, folder, &outputs);
  if (ok) {
    entry.status = run->status ? KILN__STEP_FAILED : KILN__BUILT;
    entry.source = KILN__TRACED;
    entry.inputs = kiln__read(kiln__view(&ids));
    entry.outputs = kiln__read(kiln__view(&outputs));
    entry.bytes = kiln__make_read_only(store, folder);
    entry.seconds = run->seconds;
    entry.created = kiln__time_of_day();
    entry.step = run->status ? 1 : 0;
    entry.reason = run->status ? "the command failed" : "";
    entry.log = kiln__text("");
    entry.revision = KILN__REVISION;
    entry.id.variant = kiln__variant_of(&entry);
    ok = kiln__publish(store, &entry, folder, manifest) && entry.source == KILN__TRACED;
  }
  if (ok) kiln__entry_write(record, &entry);
  kiln__buffer_free(&outputs);
  kiln__buffer_free(&ids);
  return ok;
}

bool kiln__publish_run(kiln__run_in_place *run, kiln__entry entry, kiln__buffer *record) {
  kiln__buffer manifest = {0};
  kiln__store *store = run->recorder.before.store;
  size_t pin = kiln__pin(store, entry.id.key);
  bool ok = kiln__recorder_finish(&run->recorder, &manifest) &&
            store_entry(run, entry, kiln__view(&manifest), record);
  if (!ok) kiln__mark_uncacheable(&run->recorder, "the cache", "could not be written");
  kiln__unpin(store, pin);
  kiln__buffer_free(&manifest);
  return ok;
}

/* ---- What the command leaves running ---- */

/* A reader of this process's output waits for its end, which must come when the command's does. */
static void *relay_to_end(void *output) {
  while (kiln__output_relay(output, HEARTBEAT_SECONDS)) continue;
  int null = open("/dev/null", O_WRONLY | O_CLOEXEC);
  dup2(null, STDOUT_FILENO);
  dup2(null, STDERR_FILENO);
  close(null);
  return NULL;
}

void kiln__outlive_command(kiln__run_in_place *run) {
  const int *descriptors = (const int *)run->descriptors.at;
  for (size_t i = 0; i < run->descriptors.size / sizeof *descriptors; i++) close(descriptors[i]);
  release_slot(run->lease);
  run->recorder.side = NULL;
  run->output.copy.failed = true;
  if (pthread_create(&run->thread, NULL, relay_to_end, &run->output) != 0) return;
  kiln__release_proxy(run->proxy);
  kiln__follow_descendants(&run->process, &run->recorder, true);
  pthread_join(run->thread, NULL);
}
