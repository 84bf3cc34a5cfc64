/* Runs one attempt. The sections follow its course: staging the files, executing a step, judging
 * how the step ended, running all the steps, and keeping the outputs. */
#include "runner/attempt.h"

#include "base/clock.h"
#include "base/procfs.h"
#include "deps/declared.h"
#include "deps/report.h"
#include "runner/exec_args.h"
#include "runner/scratch.h"
#include "runner/side_outputs.h"
#include "runner/worker/channel.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

enum { STREAMS = 3 };         /* standard input, output and error */
enum { SIGNAL_STATUS = 128 }; /* A shell adds this to a signal's number to make an exit status. */
enum { REASON_MAX = 1000 };   /* bytes of a reason that a step gives */

static const char KEPT[] = "kept";

/* One step of a plan. File names are relative to the work folder, and "" if not given. */
typedef struct {
  kiln__reader fields; /* the whole step, as the job's message has it */
  kiln__reader argv, depfiles;
  const char *program; /* what messages call the step */
  const char *input, *output, *errors, *status;
  const char *command;       /* a file whose lines go before `argv` */
  kiln__reader replacements; /* pairs of such a line and the word to put in its place */
  kiln__path folder;
  bool warm;         /* The step runs in a fork of the worker. */
  bool is_fallback;  /* The step runs only if the one before it has failed. */
  bool has_fallback; /* The next step is a fallback. */
} build_step;

/* ---- Failures ---- */

bool kiln__attempt_fail(kiln__attempt *attempt, kiln__status status, const char *format, ...) {
  va_list args;
  if (attempt->status != KILN__BUILT) return false;
  attempt->status = status;
  va_start(args, format);
  vsnprintf(attempt->reason, sizeof attempt->reason, format, args);
  va_end(args);
  return false;
}

/* Records that time ran out for `subject`, such as a step's program. Always returns false. */
static bool time_out(kiln__attempt *attempt, const char *subject) {
  return kiln__attempt_fail(attempt, KILN__TIMED_OUT, "%s did not finish within %g s", subject,
                            attempt->job->timeout);
}

/* Records that a file operation failed with errno. Always returns false. */
static bool cannot(kiln__attempt *attempt, const char *action, const char *name) {
  if (errno == ECANCELED) return time_out(attempt, "keeping its outputs");
  if (attempt->status == KILN__BUILT) attempt->shortage = errno;
  return kiln__attempt_fail(attempt, KILN__FAILED, "cannot %s %s: %s", action, name,
                            strerror(errno));
}

/* Whether the watchdog has ended the steps, on a timeout or a cancellation. */
static bool is_interrupted(const kiln__attempt *attempt) {
  return attempt->watchdog->progress.interrupted;
}

/* ---- Staging ---- */

static bool make_folders(kiln__attempt *attempt) {
  kiln__path scratch, home;
  kiln__hex name;
  if (!kiln__scratch(attempt->store, scratch)) return cannot(attempt, "make", "a scratch folder");
  kiln__join(attempt->folder, scratch, kiln__to_hex(name, kiln__unique()));
  kiln__join(attempt->work, attempt->folder, "work");
  kiln__join(home, attempt->folder, "home");
  if (!kiln__store_mkdir(attempt->store, attempt->folder) || mkdir(attempt->work, 0700) != 0 ||
      mkdir(home, 0700) != 0)
    return cannot(attempt, "make", "a scratch folder");
  if (!attempt->job->side.has_view) return true;
  attempt->side.store = attempt->store;
  attempt->recorder.side = &attempt->side;
  return kiln__make_view(&attempt->side, attempt->work) ||
         cannot(attempt, "make", "a scratch folder");
}

/* This comes before the files are staged, so that they are newer than all that an earlier job left
 * in a tool cache. Tools such as cargo and make go by the times of files. */
static bool open_tool_caches(kiln__attempt *attempt) {
  if (!kiln__more(&attempt->job->tool_caches)) return true;
  kiln__mark_failure_uncacheable(&attempt->recorder, "a tool cache", "was damaged");
  const char *failed =
      kiln__tool_caches_open(&attempt->tool_caches, attempt->store, attempt->job, attempt->work);
  return !failed || cannot(attempt, "set up the tool cache", failed);
}

/* Returns the path of the artifact's file that has this digest, or "". */
static const char *origin_of(const kiln__job *job, kiln__digest digest) {
  for (kiln__reader origins = job->origins; kiln__more(&origins);) {
    kiln__reader origin = kiln__take_list(&origins);
    if (kiln__same(kiln__take_digest(&origin), digest)) return kiln__take_text(&origin);
  }
  return "";
}

/* Copies an artifact's file. The key holds only the file's digest, so the copy is verified. */
static bool stage_copy(kiln__attempt *attempt, const char *path, const char *name,
                       kiln__digest digest) {
  kiln__digest found;
  if (!kiln__copy_tree(origin_of(attempt->job, digest), path))
    return cannot(attempt, "stage", name);
  if (kiln__hash_tree(path, &found) && kiln__same(found, digest)) return true;
  return kiln__attempt_fail(
      attempt, KILN__FAILED,
      "the artifact staged as %s is damaged: run kiln cache verify, and build it again", name);
}

static bool stage_file(kiln__attempt *attempt, const char *folder, kiln__reader file) {
  kiln__path path;
  const char *name = kiln__take_text(&file);
  kiln__bytes content = kiln__take_bytes(&file);
  kiln__join(path, folder, name);
  if (strchr(name, '/')) kiln__make_parents(path, 0777);
  if (kiln__more(&file)) return stage_copy(attempt, path, name, kiln__take_digest(&file));
  if (!kiln__write_file(path, content)) return cannot(attempt, "write", name);
  return true;
}

static bool stage_files(kiln__attempt *attempt, const char *folder, kiln__reader files) {
  while (kiln__more(&files))
    if (!stage_file(attempt, folder, kiln__take_list(&files))) return false;
  return true;
}

/* Another build's outputs are linked rather than copied, as they are large and only read. A
 * relative `folder` is relative to the work folder. */
static bool stage_links(kiln__attempt *attempt, const char *folder, kiln__reader outputs) {
  kiln__path target, link;
  while (kiln__more(&outputs)) {
    kiln__reader output = kiln__take_list(&outputs);
    const char *name = kiln__take_text(&output);
    kiln__join(link, attempt->work, name);
    bool is_nested = strchr(name, '/');
    if (is_nested && folder[0] != '/')
      kiln__format(target, "%s/%s/%s", attempt->work, folder, name);
    else
      kiln__join(target, folder, name);
    if (is_nested) kiln__make_parents(link, 0777);
    if (symlink(target, link) != 0) return cannot(attempt, "stage", name);
  }
  return true;
}

static bool stage_prerequisite(kiln__attempt *attempt) {
  kiln__path folder;
  const kiln__entry *first = attempt->first;
  if (!first) return true;
  kiln__append(&attempt->log, first->log.at, first->log.size);
  return stage_links(attempt, kiln__entry_folder(attempt->store, first->id, folder),
                     first->outputs);
}

/* ---- Executing one step ---- */

static const char *take_optional_text(kiln__reader *in) {
  return kiln__more(in) ? kiln__take_text(in) : "";
}

static void take_step(const kiln__attempt *attempt, kiln__reader *steps, build_step *step) {
  kiln__reader in = kiln__take_list(steps);
  step->fields = in;
  step->argv = kiln__take_list(&in);
  step->output = kiln__take_text(&in);
  step->depfiles = kiln__take_list(&in);
  step->input = kiln__take_text(&in);
  step->status = kiln__take_text(&in);
  const char *folder = kiln__take_text(&in);
  step->warm = kiln__take_bytes(&in).size > 0;
  step->errors = take_optional_text(&in);
  step->command = take_optional_text(&in);
  step->is_fallback = take_optional_text(&in)[0] != '\0';
  step->replacements = kiln__more(&in) ? kiln__take_list(&in) : kiln__read(kiln__text(""));
  if (folder[0] == '/')
    kiln__join(step->folder, "", folder + 1);
  else
    kiln__join(step->folder, attempt->work, folder);
}

static bool starts_with_fallback(const kiln__attempt *attempt, kiln__reader steps) {
  build_step step;
  if (!kiln__more(&steps)) return false;
  take_step(attempt, &steps, &step);
  return step.is_fallback;
}

static kiln__bytes replaced(kiln__reader replacements, kiln__bytes line) {
  while (kiln__more(&replacements)) {
    kiln__bytes old = kiln__take_bytes(&replacements);
    kiln__bytes word = kiln__take_bytes(&replacements);
    if (old.size == line.size && memcmp(old.at, line.at, line.size) == 0) return word;
  }
  return line;
}

/* Puts the lines of the step's `command` file before its arguments, which then lie in `room`.
 * Returns false if the file is empty or cannot be read. */
static bool read_command(const kiln__attempt *attempt, build_step *step, kiln__buffer *room) {
  kiln__path path;
  kiln__buffer text = {0};
  bool ok = kiln__read_file(kiln__join(path, attempt->work, step->command), &text) && text.size;
  for (size_t start = 0; ok && start < text.size;) {
    const char *end = memchr(text.at + start, '\n', text.size - start);
    size_t size = end ? (size_t)(end - text.at) - start : text.size - start;
    kiln__put_bytes(room, replaced(step->replacements, (kiln__bytes){text.at + start, size}));
    start += size + 1;
  }
  kiln__buffer_free(&text);
  kiln__append(room, step->argv.at, kiln__rest(step->argv).size);
  step->argv = kiln__read(kiln__view(room));
  return ok && !room->failed;
}

/* An earlier step may have left a named pipe at the path, and a plain open would block for ever. */
static int open_without_blocking(const char *path, int flags) {
  int fd = open(path, flags | O_CLOEXEC | O_NONBLOCK, 0666);
  if (fd >= 0) fcntl(fd, F_SETFL, 0);
  return fd;
}

/* Opens a file in the work folder for a step to write to, or the log if `name` is "". */
static int open_output(const kiln__attempt *attempt, const char *name) {
  kiln__path path;
  if (!name[0]) return fcntl(attempt->watchdog->log_writer, F_DUPFD_CLOEXEC, 0);
  kiln__join(path, attempt->work, name);
  if (strchr(name, '/')) kiln__make_parents(path, 0777);
  return open_without_blocking(path, O_WRONLY | O_CREAT | O_TRUNC);
}

static bool open_streams(kiln__attempt *attempt, const build_step *step, int streams[STREAMS]) {
  kiln__path path;
  const char *input = step->input[0] ? kiln__join(path, attempt->work, step->input) : "/dev/null";
  streams[STDIN_FILENO] = open_without_blocking(input, O_RDONLY);
  if (streams[STDIN_FILENO] < 0)
    return kiln__attempt_fail(attempt, KILN__FAILED, "cannot read %s: %s", step->input,
                              strerror(errno));
  streams[STDOUT_FILENO] = open_output(attempt, step->output);
  if (kiln__equal(step->errors, step->output))
    streams[STDERR_FILENO] = fcntl(streams[STDOUT_FILENO], F_DUPFD_CLOEXEC, 0);
  else
    streams[STDERR_FILENO] = open_output(attempt, step->errors);
  return streams[STDOUT_FILENO] >= 0 && streams[STDERR_FILENO] >= 0;
}

static kiln__outcome run_as_process(kiln__attempt *attempt, const build_step *step,
                                    const char *home, const int streams[STREAMS]) {
  kiln__exec_args args;
  kiln__outcome outcome = {.error = ENOMEM};
  kiln__bytes variables = kiln__view(&attempt->tool_caches.variables);
  if (kiln__exec_args_make(&args, attempt->job, step->argv, home, variables)) {
    kiln__command command = {.argv = args.argv,
                             .env = args.env,
                             .folder = step->folder,
                             .streams = {streams[0], streams[1], streams[2]},
                             .stream_count = STREAMS,
                             .traced = attempt->traced};
    outcome = kiln__run(&command, &attempt->recorder, &attempt->watchdog->progress);
  }
  kiln__exec_args_free(&args);
  return outcome;
}

/* Takes over what the supervisor recorded, and fails the attempt if the worker was at fault. */
static void apply_call_reply(kiln__attempt *attempt, const kiln__call_reply *reply) {
  kiln__append(&attempt->log, reply->log.at, reply->log.size);
  kiln__append(&attempt->manifest, reply->manifest.at, reply->manifest.size);
  if (reply->uncacheable_reason[0])
    kiln__mark_uncacheable(&attempt->recorder, "in the worker,", reply->uncacheable_reason);
  attempt->worker_reports = reply->has_report;
  if (!attempt->report_gap[0]) kiln__format(attempt->report_gap, "%s", reply->report_gap);
  if (!reply->fault[0] || reply->outcome.error || reply->outcome.untraceable) return;
  if (is_interrupted(attempt))
    kiln__attempt_fail(attempt, KILN__TIMED_OUT, "its worker %s when its %g s ran out",
                       reply->fault, attempt->job->timeout);
  else if (reply->outcome.shortage)
    kiln__attempt_fail(attempt, KILN__FAILED, "its worker %s: %s", reply->fault,
                       strerror(reply->outcome.shortage));
  else
    kiln__attempt_fail(attempt, KILN__MISSING, "its worker %s", reply->fault);
}

/* Has the worker run a step with these arguments, or with none only waits until it is ready. A
 * supervisor that dies takes its worker with it, which counts as the step being killed. */
static kiln__outcome call_worker(kiln__attempt *attempt, const kiln__buffer *arguments) {
  kiln__buffer room = {0};
  kiln__call_reply reply = {0};
  kiln__call_request request = {.job = attempt->job->message,
                                .worker = attempt->worker,
                                .preloads = attempt->preloads,
                                .traced = attempt->traced,
                                .arguments = kiln__read(kiln__view(arguments))};
  if (!arguments->failed && kiln__call_supervisor(attempt->supervisor, &request,
                                                  &attempt->watchdog->progress, &room, &reply))
    apply_call_reply(attempt, &reply);
  else
    reply.outcome = (kiln__outcome){.status = W_EXITCODE(0, SIGKILL)};
  kiln__buffer_free(&room);
  return reply.outcome;
}

/* The worker's fork opens the streams through /proc, so that a worker in any language can follow
 * the protocol without receiving descriptors. */
static kiln__outcome run_in_worker(kiln__attempt *attempt, const build_step *step, const char *home,
                                   const int streams[STREAMS]) {
  kiln__buffer arguments = {0};
  kiln__path path, name;
  if (!kiln__has_procfs()) {
    kiln__attempt_fail(attempt, KILN__FAILED, "a warm worker needs /proc to be mounted");
    return (kiln__outcome){.error = ENOENT};
  }
  kiln__put_text(&arguments, step->folder);
  kiln__put_text(&arguments, home);
  for (int i = 0; i < STREAMS; i++) {
    kiln__format(name, "fd/%d", streams[i]);
    kiln__put_text(&arguments, kiln__procfs_path(path, getpid(), name));
  }
  kiln__append(&arguments, step->argv.at, kiln__rest(step->argv).size);
  kiln__outcome outcome = call_worker(attempt, &arguments);
  kiln__buffer_free(&arguments);
  return outcome;
}

static kiln__outcome execute(kiln__attempt *attempt, const build_step *step) {
  kiln__path home;
  kiln__outcome outcome;
  int streams[STREAMS] = {-1, -1, -1};
  kiln__join(home, attempt->folder, "home");
  if (access(step->folder, X_OK) != 0)
    kiln__attempt_fail(attempt, KILN__FAILED, "cannot enter %s: %s", step->folder, strerror(errno));
  if (!open_streams(attempt, step, streams))
    outcome = (kiln__outcome){.error = errno};
  else if (step->warm)
    outcome = run_in_worker(attempt, step, home, streams);
  else
    outcome = run_as_process(attempt, step, home, streams);
  for (int i = 0; i < STREAMS; i++)
    if (streams[i] >= 0) close(streams[i]);
  return outcome;
}

/* ---- Judging how a step ended ---- */

static int signal_of(kiln__outcome outcome) {
  return WIFSIGNALED(outcome.status) ? WTERMSIG(outcome.status) : outcome.signal;
}

/* A step has exited with a failure status. Notes any reason why the failure might not repeat. */
static void note_step_failure(kiln__attempt *attempt) {
  kiln__recorder *recorder = &attempt->recorder;
  kiln__note_failure(recorder, recorder);
  if (kiln__more(&attempt->job->secrets))
    kiln__mark_uncacheable(recorder, "a failure", "may be due to a secret, which is not keyed");
  if (!attempt->traced)
    kiln__mark_uncacheable(recorder, "a step", "failed, and was not traced to see why");
}

static void note_tracing(kiln__attempt *attempt, kiln__outcome outcome) {
  attempt->resists_tracing = outcome.resists_tracing && !is_interrupted(attempt);
  attempt->untraceable = outcome.untraceable || attempt->resists_tracing;
}

static bool judge_success(kiln__attempt *attempt, kiln__outcome outcome) {
  if (outcome.crash)
    kiln__mark_uncacheable(&attempt->recorder,
                           "a process of a step got this signal:", strsignal(outcome.crash));
  return attempt->status == KILN__BUILT;
}

/* Turns a step's outcome into the attempt's status. Returns whether the attempt can go on. */
static bool judge(kiln__attempt *attempt, const char *program, kiln__outcome outcome) {
  if (attempt->untraceable)
    return kiln__attempt_fail(attempt, KILN__FAILED, "cannot trace %s", program);
  if (is_interrupted(attempt)) return time_out(attempt, program);
  if (outcome.status == 0 && !outcome.error) return judge_success(attempt, outcome);
  bool is_missing = outcome.error == ENOENT || outcome.error == EACCES || outcome.error == ENOTDIR;
  if (outcome.error)
    return kiln__attempt_fail(attempt, is_missing ? KILN__MISSING : KILN__FAILED,
                              "cannot run %s: %s", program, strerror(outcome.error));
  /* A program that runs out of memory often crashes next, so the shortage is the real cause. */
  int signal = signal_of(outcome);
  if (outcome.shortage && signal != SIGKILL)
    return kiln__attempt_fail(attempt, outcome.shortage == ENOMEM ? KILN__NO_MEMORY : KILN__FAILED,
                              "%s failed: %s", program, strerror(outcome.shortage));
  if (signal)
    return kiln__attempt_fail(attempt, signal == SIGKILL ? KILN__KILLED : KILN__FAILED,
                              "%s was ended by signal %d (%s)", program, signal, strsignal(signal));
  note_step_failure(attempt);
  return kiln__attempt_fail(attempt, KILN__STEP_FAILED, "%s exited with status %d", program,
                            WEXITSTATUS(outcome.status));
}

/* Writes the exit status to the step's `status` file, if it names one, and returns whether it did.
 * The step then counts as a success. A status that might not repeat, such as a signal's, is written
 * only for a job that is never cached. */
static bool write_status(kiln__attempt *attempt, const build_step *step, kiln__outcome outcome) {
  kiln__path path, text;
  if (!step->status[0] || outcome.error || attempt->untraceable || is_interrupted(attempt))
    return false;
  bool exited = WIFEXITED(outcome.status);
  bool would_repeat = outcome.status == 0 || (exited && !outcome.signal && !outcome.shortage);
  if (!would_repeat && attempt->job->keep) return false;
  int status = exited ? WEXITSTATUS(outcome.status) : SIGNAL_STATUS + WTERMSIG(outcome.status);
  if (status) note_step_failure(attempt);
  kiln__join(path, attempt->work, step->status);
  kiln__format(text, "%d\n", status);
  return kiln__make_parents(path, 0777) && kiln__write_file(path, kiln__text(text));
}

/* ---- Running all the steps ---- */

/* Records the files that a finished step's depfiles name. None may have changed since `start`. */
static void declare_depfiles(kiln__attempt *attempt, const build_step *step, int64_t start) {
  kiln__recorder *recorder = &attempt->recorder;
  kiln__buffer files = {0};
  kiln__use use = attempt->traced ? KILN__PROBES : KILN__READS;
  recorder->since = start;
  for (kiln__reader depfiles = step->depfiles; kiln__more(&depfiles);) {
    const char *name = kiln__take_text(&depfiles);
    bool was_written = kiln__declare_depfile(recorder, step->folder, name, use, &files);
    if (!was_written && !attempt->traced)
      kiln__mark_uncacheable(recorder, name, "was not written, and the steps cannot be traced");
  }
  if (!attempt->traced && !kiln__has_check(attempt->job))
    kiln__declare_shadows(recorder, kiln__read(kiln__view(&files)), attempt->job->search);
  recorder->since = 0;
  kiln__buffer_free(&files);
}

/* Records what a finished step that was not traced has reported, which only a warm one can do. A
 * check covers only the other steps, so it cannot make up for a worker that reports nothing. */
static void take_report(kiln__attempt *attempt, const build_step *step, int64_t start) {
  kiln__path home;
  char *gap = attempt->report_gap;
  if (!step->warm || !attempt->worker_reports) {
    attempt->has_silent_step = true;
    if (step->warm && kiln__has_check(attempt->job)) kiln__format(gap, "made no report");
    return;
  }
  kiln__join(home, attempt->folder, "home");
  if (!kiln__take_report(&attempt->recorder, home, start, gap) && !gap[0])
    kiln__format(gap, "ended a job without a report");
}

/* A launcher runs its arguments, so any word before the first option may be a program. */
static void declare_programs(kiln__attempt *attempt, const build_step *step) {
  kiln__path path;
  for (kiln__reader argv = step->argv; kiln__more(&argv);) {
    const char *word = kiln__take_text(&argv);
    if (word[0] == '-') return;
    kiln__declare_program(&attempt->recorder, step->folder, word, path);
  }
}

typedef enum { STEP_DONE, STEP_FAILED, STEP_NEEDS_FALLBACK } step_result;

/* A fallback makes what the step before it would have made, so that step's failure and its messages
 * are forgotten. Its inputs are not, since they decided that it failed. */
static step_result run_command(kiln__attempt *attempt, build_step *step, int64_t start) {
  size_t log_size = attempt->log.size;
  kiln__reader words = step->warm ? attempt->worker : step->argv;
  step->program = kiln__take_text(&words);
  if (!attempt->traced && !step->warm) declare_programs(attempt, step);
  kiln__watchdog_note_step(attempt->watchdog, step->fields, step->argv, attempt->worker);
  kiln__outcome outcome = execute(attempt, step);
  kiln__watchdog_take_log(attempt->watchdog, &attempt->log);
  note_tracing(attempt, outcome);
  if (outcome.shortage && !outcome.is_short_elsewhere) attempt->shortage = outcome.shortage;
  if (outcome.memory > attempt->memory) attempt->memory = outcome.memory;
  if (write_status(attempt, step, outcome)) outcome.status = 0;
  if (!attempt->traced) take_report(attempt, step, start);
  bool can_go_on =
      attempt->status == KILN__BUILT && !attempt->untraceable && !is_interrupted(attempt);
  if (step->has_fallback && can_go_on && (outcome.status || outcome.error)) {
    attempt->log.size = log_size;
    return STEP_NEEDS_FALLBACK;
  }
  if (!judge(attempt, step->program, outcome)) return STEP_FAILED;
  declare_depfiles(attempt, step, start);
  return STEP_DONE;
}

static step_result run_step(kiln__attempt *attempt, build_step *step, int64_t start) {
  kiln__buffer room = {0};
  step_result result = STEP_FAILED;
  if (!step->command[0] || read_command(attempt, step, &room))
    result = run_command(attempt, step, start);
  else if (step->has_fallback)
    result = STEP_NEEDS_FALLBACK;
  else
    kiln__attempt_fail(attempt, KILN__FAILED, "%s holds no command", step->command);
  kiln__buffer_free(&room);
  return result;
}

/* Starts the worker, and waits until it is ready. kiln.warm asks for this with a stepless plan. */
static bool warm_up(kiln__attempt *attempt) {
  kiln__reader worker = attempt->worker;
  kiln__outcome outcome = call_worker(attempt, &(kiln__buffer){0});
  note_tracing(attempt, outcome);
  return judge(attempt, kiln__take_text(&worker), outcome);
}

/* Runs the steps in order until one fails, recording what they use and what the plan declares. */
static bool run_steps(kiln__attempt *attempt, kiln__reader steps) {
  int64_t start = attempt->traced ? kiln__clock(CLOCK_REALTIME) : kiln__untraced_start();
  const atomic_bool *interrupted = &attempt->watchdog->progress.interrupted;
  attempt->declares = kiln__more(&attempt->job->inputs);
  if (!kiln__more(&steps) && kiln__more(&attempt->worker)) return warm_up(attempt);
  for (kiln__reader inputs = attempt->job->inputs; kiln__more(&inputs);)
    kiln__declare_tree(&attempt->recorder, kiln__take_text(&inputs), interrupted);
  if (*interrupted) return time_out(attempt, "reading its inputs");
  for (step_result last = STEP_DONE; kiln__more(&steps);) {
    build_step step;
    take_step(attempt, &steps, &step);
    attempt->step++;
    if (step.is_fallback && last == STEP_DONE) continue;
    step.has_fallback = starts_with_fallback(attempt, steps);
    attempt->declares |= kiln__more(&step.depfiles);
    last = run_step(attempt, &step, start);
    if (last == STEP_FAILED) return false;
  }
  attempt->step = 0;
  return true;
}

/* ---- Keeping the outputs ---- */

/* Adds the name and digest of a file in the kept folder to the attempt's outputs. */
static bool list_output(kiln__attempt *attempt, const char *name) {
  kiln__path path;
  kiln__digest digest;
  kiln__join(path, attempt->kept, name);
  if (!kiln__hash_tree(path, &digest)) return cannot(attempt, "read", name);
  size_t output = kiln__open_list(&attempt->outputs);
  kiln__put_text(&attempt->outputs, name);
  kiln__put_digest(&attempt->outputs, digest);
  kiln__close_list(&attempt->outputs, output);
  return true;
}

/* The output might be, or contain, a link to the user's own files. So it is copied rather than
 * moved, and whatever it links to is recorded as an input. */
static bool copy_output(kiln__attempt *attempt, const char *name, const char *from,
                        const char *to) {
  const atomic_bool *interrupted = &attempt->watchdog->progress.interrupted;
  kiln__declare_tree(&attempt->recorder, from, interrupted);
  if (kiln__make_parents(to, 0777) && kiln__copy_tree_unless(interrupted, from, to)) return true;
  if (errno != ELOOP) return cannot(attempt, "keep", name);
  return kiln__attempt_fail(attempt, KILN__FAILED, "the output %s holds a cycle of links", name);
}

/* Fails the attempt if an output is missing. What the steps wrote instead often shows why. */
static bool has_all_outputs(kiln__attempt *attempt, kiln__reader staged) {
  kiln__path path, written;
  struct stat info;
  for (kiln__reader outputs = attempt->job->outputs; kiln__more(&outputs);) {
    const char *name = kiln__take_text(&outputs);
    if (lstat(kiln__join(path, attempt->work, name), &info) == 0) continue;
    return kiln__attempt_fail(attempt, KILN__FAILED,
                              "the steps did not write the output %s; they wrote %s", name,
                              kiln__list_written(written, attempt->work, staged));
  }
  return true;
}

static bool keep_output(kiln__attempt *attempt, const char *name) {
  kiln__path from, to;
  struct stat info;
  kiln__join(from, attempt->work, name);
  kiln__join(to, attempt->kept, name);
  if (lstat(from, &info) != 0) return cannot(attempt, "keep", name);
  bool is_plain_file = S_ISREG(info.st_mode) && info.st_nlink == 1 && !strchr(name, '/');
  if (is_plain_file) {
    if (rename(from, to) != 0) return cannot(attempt, "keep", name);
  } else if (!copy_output(attempt, name, from, to)) {
    return false;
  }
  return list_output(attempt, name);
}

static bool make_empty_kept_folder(kiln__attempt *attempt, const char *name) {
  attempt->outputs.size = 0;
  kiln__join(attempt->kept, attempt->folder, name);
  kiln__remove_tree(attempt->kept);
  if (!kiln__store_mkdir(attempt->store, attempt->kept))
    return cannot(attempt, "keep", "the outputs");
  return true;
}

static bool keep_outputs(kiln__attempt *attempt, const char *folder_name) {
  if (!make_empty_kept_folder(attempt, folder_name)) return false;
  for (kiln__reader outputs = attempt->job->outputs; kiln__more(&outputs);)
    if (!keep_output(attempt, kiln__take_text(&outputs))) return false;
  return true;
}

/* Adds the side outputs as the last output, if there are any. */
static bool keep_side_outputs(kiln__attempt *attempt, kiln__reader staged) {
  kiln__buffer side = {0};
  kiln__path culprit, path;
  if (!attempt->job->side.is_kept) return true;
  kiln__side_run run = {.job = attempt->job,
                        .recorder = &attempt->recorder,
                        .work = attempt->work,
                        .staged = staged,
                        .traced = attempt->traced};
  bool ok = kiln__pack_side_outputs(run, &side, culprit);
  if (ok && side.size)
    ok = kiln__write_file(kiln__join(path, attempt->kept, KILN__SIDE_OUTPUTS), kiln__view(&side)) &&
         list_output(attempt, KILN__SIDE_OUTPUTS);
  if (!ok) cannot(attempt, "keep", culprit);
  kiln__buffer_free(&side);
  return ok;
}

/* A failure keeps the staged files, so that the user can rerun the command in its report. */
static bool keep_staged_files(kiln__attempt *attempt, kiln__reader files) {
  if (!make_empty_kept_folder(attempt, KEPT)) return false;
  if (!stage_files(attempt, attempt->kept, files)) return false;
  while (kiln__more(&files)) {
    kiln__reader file = kiln__take_list(&files);
    if (!list_output(attempt, kiln__take_text(&file))) return false;
  }
  return true;
}

/* ---- The whole attempt ---- */

/* A step that knows that its result would not repeat writes the file kiln-not-kept. The file's
 * first line is the reason. */
static void read_not_kept_file(kiln__attempt *attempt) {
  kiln__buffer text = {0};
  kiln__path path;
  char *reason = attempt->recorder.uncacheable_reason;
  if (reason[0]) return;
  if (!kiln__read_file(kiln__join(path, attempt->work, "kiln-not-kept"), &text)) return;
  kiln__append(&text, "", 1);
  int size = text.failed ? 0 : (int)strcspn(text.at, "\n");
  if (size)
    kiln__format(reason, "%.*s", size < REASON_MAX ? size : REASON_MAX, text.at);
  else
    kiln__format(reason, "a step asked for that");
  kiln__buffer_free(&text);
}

static bool are_still_staged(const kiln__attempt *attempt, kiln__reader files) {
  kiln__path path;
  while (kiln__more(&files)) {
    kiln__reader file = kiln__take_list(&files);
    kiln__join(path, attempt->work, kiln__take_text(&file));
    if (access(path, F_OK) != 0) return false;
  }
  return access(attempt->work, F_OK) == 0;
}

static void keep_scratch_if_asked(const kiln__attempt *attempt) {
  kiln__path home;
  const char *to = attempt->job->keep_scratch;
  if (to) kiln__copy_scratch(attempt->work, kiln__join(home, attempt->folder, "home"), to);
}

void kiln__attempt_run(kiln__attempt *attempt, kiln__build_spec spec) {
  attempt->worker = spec.worker;
  attempt->preloads = spec.preloads;
  attempt->recorder.before.store = attempt->store;
  attempt->recorder.search_path = attempt->job->search_path;
  attempt->recorder.noise = attempt->job->noise;
  if (attempt->traced) attempt->recorder.time_macros = attempt->job->time_macros;
  /* A worker's supervisor does not follow the ways into a checkout. */
  if (attempt->traced && attempt->job->checkout && !kiln__more(&spec.worker))
    attempt->recorder.checkout = kiln__checkout_at(attempt->job->checkout);
  if (!make_folders(attempt)) return;
  attempt->recorder.scratch = attempt->folder;
  bool ok = open_tool_caches(attempt) && stage_files(attempt, attempt->work, spec.files) &&
            stage_prerequisite(attempt) && run_steps(attempt, spec.steps);
  keep_scratch_if_asked(attempt);
  ok = ok && has_all_outputs(attempt, spec.files) && keep_outputs(attempt, KEPT) &&
       keep_side_outputs(attempt, spec.files);
  kiln__tool_caches_close(&attempt->tool_caches, attempt->store);
  read_not_kept_file(attempt);
  if (ok) return;
  attempt->lost_files = attempt->step && !are_still_staged(attempt, spec.files);
  if (!keep_staged_files(attempt, spec.files) || !keep_side_outputs(attempt, spec.files))
    attempt->kept[0] = '\0';
}

/* The member's attempt is a copy of the unit's, which takes the recorder back at the end. The
 * folders are emptied and used again, since making and removing them is slow on some disks. */
bool kiln__attempt_run_member(kiln__attempt *unit, const kiln__job *member,
                              kiln__member_outputs *kept) {
  kiln__path home, outputs;
  kiln__build_spec spec = member->group.spec;
  kiln__attempt attempt = *unit;
  kiln__join(outputs, "..", KEPT); /* A link this short needs no block of the disk. */
  attempt.job = member;
  attempt.worker = spec.worker;
  attempt.supervisor = -1;
  attempt.log = attempt.outputs = (kiln__buffer){0};
  bool ok = kiln__empty_folder(attempt.work) &&
            kiln__empty_folder(kiln__join(home, attempt.folder, "home")) &&
            stage_files(&attempt, attempt.work, spec.files) &&
            stage_links(&attempt, outputs, kiln__read(kiln__view(&unit->outputs))) &&
            run_steps(&attempt, spec.steps) && keep_outputs(&attempt, member->group.name);
  read_not_kept_file(&attempt);
  ok = ok && !attempt.log.size;
  kiln__buffer_free(&attempt.log);
  kiln__format(kept->folder, "%s", attempt.kept);
  kept->outputs = attempt.outputs;
  unit->recorder = attempt.recorder;
  unit->manifest = attempt.manifest;
  unit->memory = attempt.memory;
  return ok;
}

/* A store that was deleted and created again gives this process a different scratch folder. */
bool kiln__attempt_lost_folder(const kiln__attempt *attempt) {
  kiln__path scratch;
  if (!kiln__scratch(attempt->store, scratch)) return errno == ENOENT;
  if (attempt->shortage == ENOSPC || attempt->shortage == EDQUOT) return false;
  return !kiln__within(attempt->folder, scratch) || access(attempt->folder, F_OK) != 0;
}

void kiln__attempt_leave_folder(kiln__attempt *attempt, kiln__path folder) {
  kiln__format(folder, "%s", attempt->folder);
  attempt->folder[0] = '\0';
}

void kiln__attempt_free(kiln__attempt *attempt) {
  if (attempt->folder[0]) kiln__remove_tree(attempt->folder);
  kiln__recorder_free(&attempt->recorder);
  kiln__side_uses_free(&attempt->side);
  kiln__buffer_free(&attempt->log);
  kiln__buffer_free(&attempt->manifest);
  kiln__buffer_free(&attempt->outputs);
}
