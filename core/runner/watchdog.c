#include "runner/watchdog.h"

#include "base/clock.h"
#include "tracer/descendants.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/signalfd.h>
#include <unistd.h>

enum { TICK_MILLISECONDS = 50, TAIL_MAX = KILN__LOG_MAX / 4, HEAD_MAX = KILN__LOG_MAX - TAIL_MAX };

static const double SURVEY_SECONDS = 0.5;

/* The end of a flood is kept as well as its start, since that is where a tool says why it failed.
 */
static void trim_tail(kiln__minder *minder) {
  size_t excess = minder->tail.size > TAIL_MAX ? minder->tail.size - TAIL_MAX : 0;
  kiln__consume(&minder->tail, excess);
  minder->dropped += excess;
}

/* One read takes all that a pipe holds. */
static bool drain(kiln__minder *minder) {
  char chunk[1 << 16];
  ssize_t size = read(minder->log_pipe[0], chunk, sizeof chunk);
  if (size <= 0) return false;
  size_t room = HEAD_MAX - minder->head.size, kept = (size_t)size < room ? (size_t)size : room;
  kiln__append(&minder->head, chunk, kept);
  kiln__append(&minder->tail, chunk + kept, (size_t)size - kept);
  if (minder->tail.size > KILN__LOG_MAX) trim_tail(minder);
  return true;
}

static void interrupt(kiln__progress *progress) {
  progress->interrupted = true;
  kiln__abandon_long_hashes();
  pid_t pid = progress->pid;
  if (pid) kill(pid, SIGKILL);
}

/* Unwatched, only the step's first process is reported when it stops; the rest are looked for. */
typedef struct {
  double time;
  bool found_stopped;
} survey;

static bool is_held_up(const kiln__minder *minder, survey *last) {
  if (kiln__now() - last->time > SURVEY_SECONDS)
    *last = (survey){kiln__now(), kiln__has_stopped_descendant(getpid())};
  return minder->progress.stopped || last->found_stopped;
}

static void *mind(void *context) {
  kiln__minder *minder = context;
  struct pollfd sources[] = {{minder->log_pipe[0], POLLIN, 0}, {minder->signals, POLLIN, 0}};
  survey last = {.time = kiln__now()};
  for (;;) {
    poll(sources, minder->cancelled ? 1 : 2, TICK_MILLISECONDS);
    if (sources[1].revents) minder->cancelled = true;
    if (minder->cancelled || kiln__now() > minder->deadline) interrupt(&minder->progress);
    if (!is_held_up(minder, &last)) kiln__pulse(minder->ticket);
    pthread_mutex_lock(&minder->lock);
    drain(minder);
    pthread_mutex_unlock(&minder->lock);
  }
  return NULL;
}

bool kiln__minder_start(kiln__minder *minder, kiln__ticket ticket, double timeout) {
  sigset_t termination;
  pthread_t thread;
  *minder = (kiln__minder){
      .ticket = ticket, .lock = PTHREAD_MUTEX_INITIALIZER, .deadline = kiln__now() + timeout};
  sigemptyset(&termination);
  sigaddset(&termination, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &termination, NULL);
  minder->signals = signalfd(-1, &termination, SFD_CLOEXEC);
  return minder->signals >= 0 && pipe2(minder->log_pipe, O_CLOEXEC) == 0 &&
         fcntl(minder->log_pipe[0], F_SETFL, O_NONBLOCK) == 0 &&
         pthread_create(&thread, NULL, mind, minder) == 0;
}

void kiln__minder_take_log(kiln__minder *minder, kiln__buffer *log) {
  kiln__path note;
  pthread_mutex_lock(&minder->lock);
  while (drain(minder)) continue;
  trim_tail(minder);
  kiln__append(log, minder->head.at, minder->head.size);
  kiln__format(note, "\n[kiln: %ju bytes of output were dropped]\n", (uintmax_t)minder->dropped);
  if (minder->dropped) kiln__append(log, note, strlen(note));
  kiln__append(log, minder->tail.at, minder->tail.size);
  minder->head.size = minder->tail.size = minder->dropped = 0;
  pthread_mutex_unlock(&minder->lock);
}
