#include "runner/execute.h"

#include "base/procfs.h"
#include "runner/vectors.h"
#include "runner/worker/channel.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

enum { STREAMS = 3 };

void kiln__take_step(const kiln__attempt *attempt, kiln__reader *steps, kiln__step *step) {
  kiln__reader in = kiln__take_list(steps);
  step->argv = kiln__take_list(&in);
  step->output = kiln__take_text(&in);
  step->depfiles = kiln__take_list(&in);
  step->input = kiln__take_text(&in);
  step->status = kiln__take_text(&in);
  const char *folder = kiln__take_text(&in);
  kiln__join(step->folder, folder[0] == '/' ? "" : attempt->work, folder + (folder[0] == '/'));
  step->warm = kiln__take_bytes(&in).size;
  step->errors = kiln__more(&in) ? kiln__take_text(&in) : "";
  kiln__reader words = step->warm ? attempt->worker : step->argv;
  step->program = kiln__take_text(&words);
}

/* An earlier step may have left a named pipe there, whose other end would never be opened. */
static int open_at_once(const char *path, int flags) {
  int fd = open(path, flags | O_CLOEXEC | O_NONBLOCK, 0666);
  if (fd >= 0) fcntl(fd, F_SETFL, 0);
  return fd;
}

/* Opens a file in the work folder for a step to write to; or with no name, the log. */
static int open_output(const kiln__attempt *attempt, const char *name) {
  kiln__path path;
  if (!name[0]) return fcntl(attempt->minder->log_pipe[1], F_DUPFD_CLOEXEC, 0);
  kiln__make_parents(kiln__join(path, attempt->work, name), 0777);
  return open_at_once(path, O_WRONLY | O_CREAT | O_TRUNC);
}

static bool open_streams(kiln__attempt *attempt, const kiln__step *step, int streams[STREAMS]) {
  kiln__path path;
  const char *input = step->input[0] ? kiln__join(path, attempt->work, step->input) : "/dev/null";
  streams[0] = open_at_once(input, O_RDONLY);
  if (streams[0] < 0)
    return kiln__attempt_fail(attempt, KILN__FAILED, "cannot read %s: %s", step->input,
                              strerror(errno));
  streams[1] = open_output(attempt, step->output);
  streams[2] = kiln__equal(step->errors, step->output) ? fcntl(streams[1], F_DUPFD_CLOEXEC, 0)
                                                       : open_output(attempt, step->errors);
  return streams[1] >= 0 && streams[2] >= 0;
}

static kiln__outcome run_process(kiln__attempt *attempt, const kiln__step *step, const char *home,
                                 const int streams[STREAMS]) {
  kiln__vectors vectors;
  kiln__outcome outcome = {.error = ENOMEM};
  if (kiln__vectors_make(&vectors, attempt->job, step->argv, home))
    outcome = kiln__run(&(kiln__command){.argv = vectors.argv,
                                         .env = vectors.env,
                                         .folder = step->folder,
                                         .streams = {streams[0], streams[1], streams[2]},
                                         .stream_count = STREAMS,
                                         .traced = attempt->traced},
                        &attempt->recorder, &attempt->minder->progress);
  kiln__vectors_free(&vectors);
  return outcome;
}

static void take_reply(kiln__attempt *attempt, const kiln__reply *reply) {
  kiln__append(&attempt->log, reply->log.at, reply->log.size);
  kiln__append(&attempt->manifest, reply->manifest.at, reply->manifest.size);
  if (reply->uncacheable_reason[0])
    kiln__mark_uncacheable(&attempt->recorder, "in the worker,", reply->uncacheable_reason);
  if (!reply->fault[0] || reply->outcome.error || reply->outcome.untraceable) return;
  if (attempt->minder->progress.interrupted)
    kiln__attempt_fail(attempt, KILN__TIMED_OUT, "its worker %s when its %g s ran out",
                       reply->fault, attempt->job->timeout);
  else if (reply->outcome.shortage)
    kiln__attempt_fail(attempt, KILN__FAILED, "its worker %s: %s", reply->fault,
                       strerror(reply->outcome.shortage));
  else
    kiln__attempt_fail(attempt, KILN__MISSING, "its worker %s", reply->fault);
}

/* A keeper that is lost takes its worker with it, which is as if the step had been killed. */
static kiln__outcome ask_keeper(kiln__attempt *attempt, const kiln__buffer *fields) {
  kiln__buffer question = {0}, room = {0};
  kiln__reply reply = {0};
  kiln__put_bytes(&question, attempt->job->message);
  kiln__put_list(&question, attempt->worker);
  kiln__put_number(&question, attempt->traced);
  kiln__put_list(&question, kiln__read(kiln__view(fields)));
  if (!fields->failed && !question.failed &&
      kiln__call_keeper(attempt->keeper_line, kiln__view(&question), &attempt->minder->progress,
                        &room, &reply))
    take_reply(attempt, &reply);
  else
    reply.outcome = (kiln__outcome){.status = W_EXITCODE(0, SIGKILL)};
  kiln__buffer_free(&question);
  kiln__buffer_free(&room);
  return reply.outcome;
}

kiln__outcome kiln__warm_up(kiln__attempt *attempt) {
  return ask_keeper(attempt, &(kiln__buffer){0});
}

static kiln__outcome run_in_worker(kiln__attempt *attempt, const kiln__step *step, const char *home,
                                   const int streams[STREAMS]) {
  kiln__buffer fields = {0};
  kiln__path path, name;
  if (!kiln__has_procfs()) {
    kiln__attempt_fail(attempt, KILN__FAILED, "a warm worker needs /proc to be mounted");
    return (kiln__outcome){.error = ENOENT};
  }
  kiln__put_text(&fields, step->folder);
  kiln__put_text(&fields, home);
  for (int i = 0; i < STREAMS; i++)
    kiln__put_text(&fields,
                   kiln__procfs_path(path, getpid(), kiln__format(name, "fd/%d", streams[i])));
  kiln__append(&fields, step->argv.at, kiln__rest(step->argv).size);
  kiln__outcome outcome = ask_keeper(attempt, &fields);
  kiln__buffer_free(&fields);
  return outcome;
}

kiln__outcome kiln__execute(kiln__attempt *attempt, const kiln__step *step) {
  kiln__path home;
  int streams[STREAMS] = {-1, -1, -1};
  kiln__join(home, attempt->folder, "home");
  if (access(step->folder, X_OK) != 0)
    kiln__attempt_fail(attempt, KILN__FAILED, "cannot enter %s: %s", step->folder, strerror(errno));
  kiln__outcome outcome = !open_streams(attempt, step, streams) ? (kiln__outcome){.error = errno}
                          : step->warm ? run_in_worker(attempt, step, home, streams)
                                       : run_process(attempt, step, home, streams);
  for (int i = 0; i < STREAMS; i++)
    if (streams[i] >= 0) close(streams[i]);
  return outcome;
}
