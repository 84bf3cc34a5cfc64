#include "runner/minder.h"

#include "base/clock.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/signalfd.h>
#include <unistd.h>

enum { TICK_MILLISECONDS = 50 };

/* One read takes all that a pipe holds. */
static bool drain(kiln__minder *minder) {
  char chunk[1 << 16];
  ssize_t size = read(minder->log_pipe[0], chunk, sizeof chunk);
  if (size <= 0) return false;
  size_t room = KILN__LOG_MAX - minder->log.size, kept = (size_t)size < room ? (size_t)size : room;
  kiln__append(&minder->log, chunk, kept);
  minder->dropped += (size_t)size - kept;
  return true;
}

static void interrupt(kiln__progress *progress) {
  progress->interrupted = true;
  pid_t pid = progress->pid;
  if (pid) kill(pid, SIGKILL);
}

static void *mind(void *context) {
  kiln__minder *minder = context;
  struct pollfd sources[] = {{minder->log_pipe[0], POLLIN, 0}, {minder->signals, POLLIN, 0}};
  for (;;) {
    poll(sources, minder->cancelled ? 1 : 2, TICK_MILLISECONDS);
    if (sources[1].revents) minder->cancelled = true;
    if (minder->cancelled || kiln__now() > minder->deadline) interrupt(&minder->progress);
    if (!minder->progress.stopped) kiln__pulse(minder->ticket);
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
  kiln__append(log, minder->log.at, minder->log.size);
  kiln__format(note, "\n[kiln: %ju more bytes of output were dropped]\n",
               (uintmax_t)minder->dropped);
  if (minder->dropped) kiln__append(log, note, strlen(note));
  minder->log.size = minder->dropped = 0;
  pthread_mutex_unlock(&minder->lock);
}
