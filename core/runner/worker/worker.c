/* Starts a warm worker in a folder of its own, and speaks its protocol. */
#include "runner/worker/worker.h"

#include "base/procfs.h"
#include "deps/declared.h"
#include "deps/manifest.h"
#include "deps/report.h"
#include "runner/exec_args.h"
#include "runner/worker/channel.h"
#include "store/digests.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
  CHUNK = 4096, /* It also bounds the length of a line from the worker. */
  LOG_MAX = 1 << 20,
  SEND_MILLISECONDS = 5000,
  SMALL_FILE_MAX = 1 << 16,
  BACKDATE_SECONDS = 4, /* It is longer than the timestamp tick of any file system. */
};

/* The log lies beside the worker's folder, because nothing in that folder may change. */
static char *log_path(const kiln__worker *worker, kiln__path path) {
  return kiln__format(path, "%s.log", worker->folder);
}

static bool make_folder(kiln__worker *worker, kiln__store *store) {
  kiln__path scratch;
  kiln__hex name;
  if (!kiln__scratch(store, scratch)) return false;
  kiln__join(worker->folder, scratch, kiln__to_hex(name, kiln__unique()));
  return mkdir(worker->folder, 0700) == 0;
}

/* An untraced worker depends on its program, and on any files among its arguments. The rest it is
 * asked to report, by `variables`. They name the program, since that may be a wrapper whose inputs
 * the worker cannot see. */
static void prepare_untraced(kiln__worker *worker, kiln__reader argv, kiln__buffer *variables) {
  kiln__path program, variable;
  kiln__declare_program(&worker->recorder, worker->folder, kiln__take_text(&argv), program);
  while (kiln__more(&argv))
    kiln__note(&worker->recorder, getpid(), kiln__take_text(&argv), KILN__PROBES);
  kiln__put_text(variables, "KILN_WORKER_REPORT=" KILN__REPORT_FILE);
  kiln__put_text(variables, kiln__format(variable, "KILN_WORKER_PROGRAM=%.4000s", program));
  worker->start = kiln__untraced_start();
}

static void launch(kiln__worker *worker, const kiln__job *job, kiln__reader argv, int socket) {
  kiln__exec_args args;
  kiln__path path;
  kiln__buffer variables = {0};
  for (kiln__reader inputs = job->inputs; kiln__more(&inputs);)
    kiln__declare_tree(&worker->recorder, kiln__take_text(&inputs), NULL);
  if (!worker->traced) prepare_untraced(worker, argv, &variables);
  int log = open(log_path(worker, path), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
  int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
  if (kiln__exec_args_make(&args, job, argv, worker->folder, kiln__view(&variables)) && log >= 0 &&
      nothing >= 0)
    kiln__start(&worker->process, &(kiln__command){.argv = args.argv,
                                                   .env = args.env,
                                                   .folder = worker->folder,
                                                   .streams = {nothing, log, log, socket},
                                                   .stream_count = 4,
                                                   .traced = worker->traced});
  else
    worker->process.outcome.error = errno;
  kiln__exec_args_free(&args);
  kiln__buffer_free(&variables);
  close(log);
  close(nothing);
}

/* Gives a new worker its folder and its recorder. `call` and `job` point into its `request`. */
static bool prepare(kiln__worker *worker, kiln__store *store, kiln__bytes request,
                    kiln__call_request *call, kiln__job *job) {
  *worker =
      (kiln__worker){.state = KILN__STARTING, .requests = -1, .answers = -1, .far_ends = {-1, -1}};
  kiln__append(&worker->request, request.at, request.size);
  if (!kiln__call_request_read(kiln__view(&worker->request), call)) return false;
  if (!kiln__job_read(call->job, job)) return false;
  worker->traced = call->traced;
  worker->recorder.before.store = store;
  worker->recorder.search_path = job->search_path;
  worker->recorder.noise = job->noise;
  return make_folder(worker, store);
}

void kiln__worker_start(kiln__worker *worker, kiln__store *store, kiln__bytes request) {
  kiln__call_request call;
  kiln__job job;
  int ends[2];
  if (prepare(worker, store, request, &call, &job) &&
      socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0) {
    worker->answers = ends[0];
    worker->requests = fcntl(ends[0], F_DUPFD_CLOEXEC, 0);
    fcntl(worker->requests, F_SETFL, O_NONBLOCK);
    launch(worker, &job, call.worker, ends[1]);
    close(ends[1]);
  } else {
    worker->process.outcome.error = errno;
  }
  worker->process.affinity = &worker->affinity;
  worker->tree.worker = worker->process.pid;
}

/* Opens a pipe, and gives its two ends. */
static bool open_pipe(int *reader, int *writer) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC | O_NONBLOCK) != 0) return false;
  *reader = ends[0];
  *writer = ends[1];
  return true;
}

bool kiln__worker_prepare_child(kiln__worker *child, kiln__store *store, kiln__bytes request,
                                const char *text, kiln__buffer *fields) {
  kiln__call_request call;
  kiln__job job;
  kiln__path path, name;
  if (!prepare(child, store, request, &call, &job)) return false;
  if (!open_pipe(&child->far_ends[0], &child->requests)) return false;
  if (!open_pipe(&child->answers, &child->far_ends[1])) return false;
  kiln__put_text(fields, child->folder);
  for (size_t i = 0; i < KILN__COUNT(child->far_ends); i++) {
    kiln__format(name, "fd/%d", child->far_ends[i]);
    kiln__put_text(fields, kiln__procfs_path(path, getpid(), name));
  }
  kiln__put_text(fields, text);
  return !fields->failed;
}

void kiln__worker_read_log(const kiln__worker *worker, kiln__buffer *log) {
  kiln__path path;
  int fd = open(log_path(worker, path), O_RDONLY | O_CLOEXEC);
  char *room = kiln__reserve(log, LOG_MAX);
  ssize_t size = fd >= 0 && room ? read(fd, room, LOG_MAX) : 0;
  log->size += size > 0 ? (size_t)size : 0;
  close(fd);
}

/* Appends the state of a path and of all below it. Stat hashes reveal even a change that was
 * undone. A small file is also read, as its stat hash may miss a change within one tick of the
 * clock. A large file is not read, because this runs after every step. */
static bool summarise(void *summary, const char *path, const char *name) {
  struct stat info;
  kiln__digest digest;
  kiln__kind kind = kiln__kind_of(path, &info);
  (void)name;
  kiln__put_text(summary, path);
  if (kind == KILN__ABSENT || kind == KILN__DENIED) return true;
  kiln__append(summary, &(uint64_t){kiln__hash_stat(&info)}, sizeof(uint64_t));
  if (kind == KILN__FOLDER) return kiln__each_in(path, summarise, summary);
  if (kind == KILN__FILE && info.st_size <= SMALL_FILE_MAX && kiln__hash_file(path, &digest))
    kiln__put_digest(summary, digest);
  return true;
}

/* Sets the times of folders to the past, so that a file that is created and then removed changes
 * its folder's stat hash, however soon that happens. */
static bool backdate(void *unused, const char *path, const char *name) {
  struct stat info;
  (void)name;
  if (kiln__kind_of(path, &info) != KILN__FOLDER) return true;
  const struct timespec times[] = {{.tv_nsec = UTIME_OMIT},
                                   {.tv_sec = info.st_mtim.tv_sec - BACKDATE_SECONDS}};
  utimensat(AT_FDCWD, path, times, 0);
  return kiln__each_in(path, backdate, unused);
}

static kiln__digest digest_of_folder(const kiln__worker *worker) {
  kiln__buffer summary = {0};
  bool ok = summarise(&summary, worker->folder, "") && !summary.failed;
  kiln__digest digest = ok ? kiln__hash(kiln__view(&summary)) : kiln__unique();
  kiln__buffer_free(&summary);
  return digest;
}

bool kiln__worker_has_changed_folder(const kiln__worker *worker) {
  return !kiln__same(digest_of_folder(worker), worker->folder_digest);
}

/* Whether the last manifest is still exact. Checking it takes a third of the time that making a new
 * one does. Only a stat hash shows that a file was changed and changed back. */
static bool is_manifest_current(kiln__worker *worker) {
  const kiln__recorder *recorder = &worker->recorder;
  if (!worker->manifest.size || worker->uses != recorder->uses) return false;
  if (!kiln__has_all_stat_hashes(kiln__view(&worker->manifest))) return false;
  kiln__snapshot now = {.store = recorder->before.store};
  bool is_touched = false;
  bool is_stale = kiln__check_manifest(&now, recorder->search_path, &worker->manifest, &is_touched);
  kiln__snapshot_clear(&now);
  return !is_stale && !is_touched;
}

bool kiln__worker_update_manifest(kiln__worker *worker) {
  if (worker->recorder.uncacheable_reason[0]) return false;
  if (is_manifest_current(worker)) return true;
  worker->manifest.size = 0;
  worker->uses = worker->recorder.uses;
  return kiln__recorder_finish(&worker->recorder, &worker->manifest);
}

void kiln__worker_free(kiln__worker *worker) {
  kiln__path path;
  close(worker->requests);
  close(worker->answers);
  close(worker->far_ends[0]);
  close(worker->far_ends[1]);
  if (worker->folder[0]) unlink(log_path(worker, path));
  kiln__remove_tree(worker->folder);
  kiln__buffer_free(&worker->tree.members);
  kiln__recorder_free(&worker->recorder);
  kiln__buffer_free(&worker->manifest);
  kiln__buffer_free(&worker->received);
  kiln__buffer_free(&worker->request);
  *worker = (kiln__worker){0};
}

kiln__outcome kiln__worker_stop(kiln__worker *worker) {
  kiln__affinity_restore(&worker->affinity);
  kiln__outcome outcome = kiln__finish(&worker->process);
  kiln__worker_free(worker);
  return outcome;
}

static size_t count_texts(kiln__reader texts) {
  size_t count = 0;
  for (; kiln__more(&texts); count++) kiln__take_text(&texts);
  return count;
}

/* A worker that does not read must not block its supervisor for ever. */
static bool write_in_time(int fd, kiln__bytes bytes) {
  for (size_t done = 0; done < bytes.size;) {
    if (poll(&(struct pollfd){fd, POLLOUT, 0}, 1, SEND_MILLISECONDS) <= 0) return false;
    ssize_t size = write(fd, bytes.at + done, bytes.size - done);
    if (size < 0) return false;
    done += (size_t)size;
  }
  return true;
}

bool kiln__worker_send(int requests, const char *verb, kiln__reader fields) {
  kiln__buffer message = {0};
  kiln__path count;
  kiln__append(&message, verb, strlen(verb) + 1);
  kiln__format(count, "%zu", count_texts(fields));
  kiln__append(&message, count, strlen(count) + 1);
  while (kiln__more(&fields)) {
    kiln__bytes field = kiln__take_bytes(&fields);
    kiln__append(&message, field.at, field.size + 1);
  }
  bool is_sent = !message.failed && write_in_time(requests, kiln__view(&message));
  kiln__buffer_free(&message);
  return is_sent;
}

void kiln__worker_receive(kiln__worker *worker) {
  char *room = worker->received.size < CHUNK ? kiln__reserve(&worker->received, CHUNK) : NULL;
  ssize_t size = room ? read(worker->answers, room, CHUNK) : 0;
  if (size > 0) {
    worker->received.size += (size_t)size;
    return;
  }
  close(worker->answers);
  worker->answers = -1;
}

/* Reads a number at `*text`, and moves past it. Returns false if there is none. */
static bool take_number(const char **text, long *number) {
  const char *start = *text;
  char *end;
  *number = strtol(start, &end, 10);
  *text = end;
  return end > start;
}

static kiln__line parse_answer(const char *text) {
  static const char DONE[] = "done ";
  bool is_done = kiln__starts(text, DONE);
  kiln__line line = {.kind = is_done ? KILN__DONE_LINE : KILN__NUMBER_LINE};
  if (is_done) text += strlen(DONE);
  if (!take_number(&text, &line.number) || (is_done && !take_number(&text, &line.fd)) || *text)
    line.kind = KILN__WRONG_LINE;
  return line;
}

static kiln__line parse_line(kiln__worker *worker, const char *text) {
  if (worker->state == KILN__READY) return parse_answer(text);
  if (!kiln__equal(text, "ready")) return (kiln__line){.kind = KILN__WRONG_LINE};
  worker->state = KILN__READY;
  if (!worker->traced)
    worker->has_report =
        kiln__take_report(&worker->recorder, worker->folder, worker->start, worker->report_gap);
  backdate(NULL, worker->folder, "");
  worker->folder_digest = digest_of_folder(worker);
  return (kiln__line){.kind = KILN__READY_LINE};
}

kiln__line kiln__worker_take_line(kiln__worker *worker) {
  kiln__bytes received = kiln__view(&worker->received);
  const char *newline = memchr(received.at, '\n', received.size);
  if (!newline) return (kiln__line){.kind = KILN__NO_LINE};
  size_t length = (size_t)(newline - received.at);
  worker->received.at[length] = '\0';
  kiln__line line = parse_line(worker, received.at);
  kiln__consume(&worker->received, length + 1);
  return line;
}
