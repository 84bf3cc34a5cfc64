/* The watchdog's thread, which polls the log pipe, SIGTERM and the deadline, and wakes on a short
 * tick. */
#include "runner/watchdog.h"

#include "base/clock.h"
#include "base/named_fields.h"
#include "tracer/descendants.h"

#include <fcntl.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <sys/signalfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

enum { TICK_MILLISECONDS = 50, PIPE_CAPACITY = 1 << 16 };
/* The end of a long output is kept as well as its start, since a tool says there why it failed. */
enum { TAIL_MAX = KILN__LOG_MAX / 4, HEAD_MAX = KILN__LOG_MAX - TAIL_MAX };

static const double SCAN_SECONDS = 0.5;
/* A tick is soon enough for a longer timeout, which therefore needs no timer. */
static const double TIMER_SECONDS_MAX = 60;

/* Ends a note's message, sends it and frees it. The caller holds the lock. */
static void finish_note(kiln__watchdog *watchdog, kiln__buffer *note, size_t start) {
  kiln__close_list(note, start);
  if (!note->failed) watchdog->send_note(kiln__view(note));
  kiln__buffer_free(note);
}

static void note_output(kiln__watchdog *watchdog, kiln__bytes output) {
  kiln__buffer note = {0};
  if (!watchdog->send_note || !output.size) return;
  size_t start = kiln__open_message(&note);
  kiln__put_bytes(kiln__put_field(&note, "output"), output);
  finish_note(watchdog, &note, start);
}

void kiln__watchdog_note_step(kiln__watchdog *watchdog, kiln__reader step, kiln__reader argv,
                              kiln__reader worker) {
  kiln__buffer note = {0};
  if (!watchdog->send_note) return;
  size_t start = kiln__open_message(&note);
  kiln__put_list(kiln__put_field(&note, "step"), step);
  kiln__put_list(kiln__put_field(&note, "argv"), argv);
  kiln__put_list(kiln__put_field(&note, "worker"), worker);
  pthread_mutex_lock(&watchdog->lock);
  finish_note(watchdog, &note, start);
  pthread_mutex_unlock(&watchdog->lock);
}

static void trim_tail(kiln__watchdog *watchdog) {
  size_t excess = watchdog->tail.size > TAIL_MAX ? watchdog->tail.size - TAIL_MAX : 0;
  kiln__consume(&watchdog->tail, excess);
  watchdog->dropped += excess;
}

/* Reads what the log pipe holds. Returns false if the pipe was empty. */
static bool read_output(kiln__watchdog *watchdog) {
  char chunk[PIPE_CAPACITY];
  ssize_t size = read(watchdog->log_reader, chunk, sizeof chunk);
  if (size <= 0) return false;
  size_t room = HEAD_MAX - watchdog->head.size;
  size_t for_head = (size_t)size < room ? (size_t)size : room;
  kiln__append(&watchdog->head, chunk, for_head);
  note_output(watchdog, (kiln__bytes){chunk, for_head});
  kiln__append(&watchdog->tail, chunk + for_head, (size_t)size - for_head);
  if (watchdog->tail.size > KILN__LOG_MAX) trim_tail(watchdog);
  return true;
}

static void interrupt(kiln__progress *progress) {
  progress->interrupted = true;
  kiln__abandon_long_hashes();
  pid_t pid = progress->pid;
  if (pid) kill(pid, SIGKILL);
}

/* The last scan of /proc for stopped descendants. */
typedef struct {
  double time;
  bool found_stopped;
} process_scan;

/* Whether any process of the step is stopped. Without tracing, only the step's first process
 * reports its stops, so /proc is scanned for the others. */
static bool is_step_stopped(const kiln__watchdog *watchdog, process_scan *last) {
  if (kiln__now() - last->time > SCAN_SECONDS)
    *last = (process_scan){kiln__now(), kiln__has_stopped_descendant(getpid())};
  return watchdog->progress.stopped || last->found_stopped;
}

static void *run_thread(void *context) {
  enum { LOG, SIGNALS, TIMER, SOURCES };
  kiln__watchdog *watchdog = context;
  struct pollfd sources[SOURCES] = {[LOG] = {watchdog->log_reader, POLLIN, 0},
                                    [SIGNALS] = {watchdog->signals, POLLIN, 0},
                                    [TIMER] = {watchdog->timer, POLLIN, 0}};
  process_scan last = {.time = kiln__now()};
  for (;;) {
    poll(sources, SOURCES, TICK_MILLISECONDS);
    if (sources[SIGNALS].revents) {
      watchdog->cancelled = true;
      sources[SIGNALS].fd = -1; /* The signal is never read, so it would wake every poll. */
    }
    if (sources[TIMER].revents) (void)!read(watchdog->timer, &(uint64_t){0}, sizeof(uint64_t));
    bool is_stopped = is_step_stopped(watchdog, &last);
    pthread_mutex_lock(&watchdog->lock);
    if (watchdog->cancelled || kiln__now() > watchdog->deadline) interrupt(&watchdog->progress);
    if (!is_stopped && watchdog->lease.fd >= 0) kiln__heartbeat(watchdog->lease);
    read_output(watchdog);
    pthread_mutex_unlock(&watchdog->lock);
  }
  return NULL;
}

bool kiln__watchdog_start(kiln__watchdog *watchdog) {
  sigset_t termination;
  pthread_t thread;
  int ends[2];
  *watchdog =
      (kiln__watchdog){.lease.fd = -1, .lock = PTHREAD_MUTEX_INITIALIZER, .deadline = INFINITY};
  sigemptyset(&termination);
  sigaddset(&termination, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &termination, NULL);
  watchdog->signals = signalfd(-1, &termination, SFD_CLOEXEC);
  watchdog->timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
  if (watchdog->signals < 0 || pipe2(ends, O_CLOEXEC) != 0) return false;
  watchdog->log_reader = ends[0];
  watchdog->log_writer = ends[1];
  if (fcntl(watchdog->log_reader, F_SETFL, O_NONBLOCK) != 0) return false;
  return pthread_create(&thread, NULL, run_thread, watchdog) == 0;
}

/* A timer of zero would never fire, so a nanosecond is added. Without a timer, a tick must do. */
static void start_timer(int timer, double seconds) {
  int64_t nanoseconds = (int64_t)(seconds * 1e9) + 1;
  struct itimerspec once = {.it_value = {nanoseconds / 1000000000, nanoseconds % 1000000000}};
  timerfd_settime(timer, 0, &once, NULL);
}

void kiln__watchdog_begin_job(kiln__watchdog *watchdog, kiln__slot_lease lease, double timeout,
                              kiln__note_sender *send_note) {
  pthread_mutex_lock(&watchdog->lock);
  watchdog->lease = lease;
  watchdog->deadline = kiln__now() + timeout;
  watchdog->send_note = send_note;
  pthread_mutex_unlock(&watchdog->lock);
  if (timeout < TIMER_SECONDS_MAX) start_timer(watchdog->timer, timeout);
  /* The steps share the pipe's flags, so one of an earlier job may have made it non-blocking. */
  fcntl(watchdog->log_writer, F_SETFL, 0);
}

void kiln__watchdog_end_job(kiln__watchdog *watchdog) {
  pthread_mutex_lock(&watchdog->lock);
  if (watchdog->lease.fd >= 0) close(watchdog->lease.fd);
  watchdog->lease.fd = -1;
  watchdog->deadline = INFINITY;
  watchdog->send_note = NULL;
  pthread_mutex_unlock(&watchdog->lock);
}

void kiln__watchdog_take_log(kiln__watchdog *watchdog, kiln__buffer *log) {
  kiln__path note;
  pthread_mutex_lock(&watchdog->lock);
  if (kiln__now() > watchdog->deadline) interrupt(&watchdog->progress);
  while (read_output(watchdog)) continue;
  trim_tail(watchdog);
  kiln__append(log, watchdog->head.at, watchdog->head.size);
  if (watchdog->dropped) {
    kiln__format(note, "\n[kiln: %ju bytes of output were dropped]\n",
                 (uintmax_t)watchdog->dropped);
    kiln__append(log, note, strlen(note));
    note_output(watchdog, kiln__text(note));
  }
  note_output(watchdog, kiln__view(&watchdog->tail));
  kiln__append(log, watchdog->tail.at, watchdog->tail.size);
  watchdog->head.size = watchdog->tail.size = watchdog->dropped = 0;
  pthread_mutex_unlock(&watchdog->lock);
}
