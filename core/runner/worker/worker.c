#include "runner/worker/worker.h"

#include "deps/declared.h"
#include "runner/vectors.h"
#include "store/digests.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

enum { CHUNK = 4096, LOG_MAX = 1 << 20, SEND_SECONDS = 5, REREAD_MAX = 1 << 16 };
enum { BACKDATE_SECONDS = 4 }; /* more than any file system's tick */

/* Beside the folder, whose contents must not change. */
static char *log_path(const kiln__worker *worker, kiln__path path) {
  return kiln__format(path, "%s.log", worker->folder);
}

static bool make_folder(kiln__worker *worker, kiln__store *store) {
  kiln__path scratch;
  kiln__hex name;
  return kiln__scratch(store, scratch) &&
         mkdir(kiln__join(worker->folder, scratch, kiln__to_hex(name, kiln__unique())), 0700) == 0;
}

/* Unwatched, it rests on its program, the files among its arguments, and the plan's inputs. */
static void declare(kiln__worker *worker, kiln__job job, kiln__reader argv) {
  while (kiln__more(&job.inputs))
    kiln__declare_tree(&worker->recorder, kiln__take_text(&job.inputs), NULL);
  if (worker->traced) return;
  kiln__declare_program(&worker->recorder, worker->folder, kiln__take_text(&argv));
  while (kiln__more(&argv))
    kiln__note(&worker->recorder, getpid(), kiln__take_text(&argv), KILN__PROBES);
}

static void launch(kiln__worker *worker, const kiln__job *job, kiln__reader argv, int channel) {
  kiln__vectors vectors;
  kiln__path path;
  int log = open(log_path(worker, path), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
  int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
  if (kiln__vectors_make(&vectors, job, argv, worker->folder) && log >= 0 && nothing >= 0)
    kiln__start(&worker->process, &(kiln__command){.argv = vectors.argv,
                                                   .env = vectors.env,
                                                   .folder = worker->folder,
                                                   .streams = {nothing, log, log, channel},
                                                   .stream_count = 4,
                                                   .traced = worker->traced});
  else
    worker->process.outcome.error = errno;
  kiln__vectors_free(&vectors);
  close(log);
  close(nothing);
}

void kiln__worker_start(kiln__worker *worker, kiln__store *store, kiln__bytes question,
                        bool traced) {
  kiln__job job;
  int ends[2] = {-1, -1};
  *worker = (kiln__worker){.warmth = KILN__WARMING, .traced = traced};
  kiln__append(&worker->question, question.at, question.size);
  kiln__reader in = kiln__read(kiln__view(&worker->question));
  if (kiln__job_read(kiln__take_bytes(&in), &job) && make_folder(worker, store) &&
      socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0) {
    worker->recorder.before.store = store;
    worker->recorder.search_path = job.search_path;
    kiln__reader argv = kiln__take_list(&in);
    declare(worker, job, argv);
    launch(worker, &job, argv, ends[1]);
    close(ends[1]);
  } else {
    worker->process.outcome.error = errno;
  }
  worker->channel = ends[0];
  worker->lineage.worker = worker->process.pid;
  /* A worker that does not read must not hold its keeper for ever. */
  setsockopt(ends[0], SOL_SOCKET, SO_SNDTIMEO, &(struct timeval){SEND_SECONDS, 0},
             sizeof(struct timeval));
}

void kiln__worker_read_log(const kiln__worker *worker, kiln__buffer *log) {
  kiln__path path;
  int fd = open(log_path(worker, path), O_RDONLY | O_CLOEXEC);
  char *room = kiln__reserve(log, LOG_MAX);
  ssize_t size = fd >= 0 && room ? read(fd, room, LOG_MAX) : 0;
  log->size += size > 0 ? (size_t)size : 0;
  close(fd);
}

/* Stamps show what was changed and changed back. A small file is read too, as its stamp may miss
 * a change within one tick of the clock; a large one is not, since this runs for every job. */
static bool summarise(void *summary, const char *path, const char *name) {
  struct stat info;
  kiln__digest digest;
  kiln__kind kind = kiln__kind_of(path, &info);
  (void)name;
  kiln__put_text(summary, path);
  if (kind == KILN__ABSENT || kind == KILN__DENIED) return true;
  kiln__append(summary, &(uint64_t){kiln__hash_stat(&info)}, sizeof(uint64_t));
  if (kind == KILN__FOLDER) return kiln__each_in(path, summarise, summary);
  if (kind == KILN__FILE && info.st_size <= REREAD_MAX && kiln__hash_file(path, &digest))
    kiln__put_digest(summary, digest);
  return true;
}

/* Dates folders in the past, so that a name that comes and goes changes a stamp however soon. */
static bool backdate(void *unused, const char *path, const char *name) {
  struct stat info;
  (void)name;
  if (kiln__kind_of(path, &info) != KILN__FOLDER) return true;
  const struct timespec times[] = {{.tv_nsec = UTIME_OMIT},
                                   {.tv_sec = info.st_mtim.tv_sec - BACKDATE_SECONDS}};
  utimensat(AT_FDCWD, path, times, 0);
  return kiln__each_in(path, backdate, unused);
}

static kiln__digest contents_of(const kiln__worker *worker) {
  kiln__buffer summary = {0};
  bool ok = summarise(&summary, worker->folder, "") && !summary.failed;
  kiln__digest digest = ok ? kiln__hash(kiln__view(&summary)) : kiln__unique();
  kiln__buffer_free(&summary);
  return digest;
}

bool kiln__worker_check_folder(kiln__worker *worker) {
  if (kiln__same(contents_of(worker), worker->contents)) return true;
  kiln__mark_uncacheable(&worker->recorder, "a job", "changed the folder that all jobs share");
  return false;
}

kiln__outcome kiln__worker_stop(kiln__worker *worker) {
  kiln__path path;
  kiln__outcome outcome = kiln__finish(&worker->process);
  close(worker->channel);
  if (worker->folder[0]) unlink(log_path(worker, path));
  kiln__remove_tree(worker->folder);
  kiln__buffer_free(&worker->lineage.members);
  kiln__recorder_free(&worker->recorder);
  kiln__buffer_free(&worker->heard);
  kiln__buffer_free(&worker->question);
  *worker = (kiln__worker){0};
  return outcome;
}

void kiln__worker_tell(kiln__worker *worker, const char *verb, kiln__reader fields) {
  kiln__buffer message = {0};
  kiln__path count;
  size_t field_count = 0;
  for (kiln__reader in = fields; kiln__more(&in); kiln__take_text(&in)) field_count++;
  kiln__append(&message, verb, strlen(verb) + 1);
  kiln__format(count, "%zu", field_count);
  kiln__append(&message, count, strlen(count) + 1);
  while (kiln__more(&fields)) {
    kiln__bytes field = kiln__take_bytes(&fields);
    kiln__append(&message, field.at, field.size + 1);
  }
  if (message.failed || !kiln__write_all(worker->channel, kiln__view(&message)))
    shutdown(worker->channel, SHUT_RDWR);
  kiln__buffer_free(&message);
}

bool kiln__worker_listen(kiln__worker *worker) {
  char *room = worker->heard.size < CHUNK ? kiln__reserve(&worker->heard, CHUNK) : NULL;
  ssize_t size = room ? read(worker->channel, room, CHUNK) : 0;
  worker->heard.size += size > 0 ? (size_t)size : 0;
  return size > 0;
}

static kiln__line understand(kiln__worker *worker, const char *line, long *number) {
  char *end;
  *number = strtol(line, &end, 10);
  if (worker->warmth == KILN__READY)
    return end > line && !*end ? KILN__NUMBER_LINE : KILN__WRONG_LINE;
  if (!kiln__equal(line, "ready")) return KILN__WRONG_LINE;
  worker->warmth = KILN__READY;
  worker->lineage.is_ready = true;
  backdate(NULL, worker->folder, "");
  worker->contents = contents_of(worker);
  return KILN__READY_LINE;
}

kiln__line kiln__worker_take_line(kiln__worker *worker, long *number) {
  kiln__bytes heard = kiln__view(&worker->heard);
  char *newline = memchr(heard.at, '\n', heard.size);
  if (!newline) return KILN__NO_LINE;
  *newline = '\0';
  kiln__line line = understand(worker, heard.at, number);
  kiln__consume(&worker->heard, (size_t)(newline + 1 - heard.at));
  return line;
}
