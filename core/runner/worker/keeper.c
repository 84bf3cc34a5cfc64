#include "runner/worker/keeper.h"

#include "runner/streams.h"
#include "runner/worker/line.h"
#include "runner/worker/worker.h"
#include "watch/family.h"

#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/queue.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

typedef enum { QUEUED, FORKING, RUNNING, ENDED, REAPING } stage;

/* One call, from its arrival to its reply. */
typedef struct visit {
  TAILQ_ENTRY(visit) link;
  kiln__call call;
  kiln__buffer question;
  kiln__reader fields;
  bool watched;
  bool trusts_worker; /* The worker was started after this arrived. */
  bool called_off;
  stage stage;
  pid_t pid;
  int pidfd;
  kiln__recorder recorder;
  kiln__ending ending;
} visit;

static struct {
  kiln__store store;
  kiln__worker worker;
  TAILQ_HEAD(, visit) visits;
  size_t count;
  int signals;
} keeper;

/* Names each `each`, which the body may dismiss. */
#define EACH_VISIT                                                                                 \
  for (visit *each = TAILQ_FIRST(&keeper.visits), *next;                                           \
       each && (next = TAILQ_NEXT(each, link), true); each = next)

static visit *first_at(stage wanted) {
  EACH_VISIT if (each->stage == wanted) return each;
  return NULL;
}

static void dismiss(visit *done, kiln__reply reply) {
  kiln__end_call(done->call, &reply);
  if (done->pidfd >= 0) close(done->pidfd);
  kiln__recorder_free(&done->recorder);
  kiln__buffer_free(&done->question);
  TAILQ_REMOVE(&keeper.visits, done, link);
  keeper.count--;
  free(done);
}

static void complete(visit *done) {
  kiln__buffer facts = {0};
  const char *doubt = !kiln__conclude(&keeper.worker.recorder, &facts)
                          ? keeper.worker.recorder.doubt
                      : !kiln__conclude(&done->recorder, &facts) ? done->recorder.doubt
                                                                 : "";
  dismiss(done, (kiln__reply){done->ending, true, doubt, kiln__view(&facts), kiln__text("")});
  kiln__buffer_free(&facts);
}

/* Those who waited for a worker that never got ready are told why. Those whose jobs died with it
 * are told that they were killed, and the runner tries them again. */
static void lose_worker(void) {
  kiln__buffer log = {0};
  bool was_ready = keeper.worker.warmth == KILN__READY;
  kiln__ending ending = kiln__worker_stop(&keeper.worker, &log);
  if (was_ready) ending = (kiln__ending){.status = W_EXITCODE(0, SIGKILL)};
  EACH_VISIT {
    if (each->stage != QUEUED || each->trusts_worker)
      dismiss(each, (kiln__reply){ending, was_ready, "", kiln__text(""), kiln__view(&log)});
  }
  kiln__buffer_free(&log);
}

static void start_worker(const visit *first) {
  kiln__worker_start(&keeper.worker, &keeper.store, kiln__view(&first->question), first->watched);
  EACH_VISIT each->trusts_worker = each->watched == first->watched;
  if (keeper.worker.process.pid <= 0) lose_worker();
}

static bool suits(const visit *guest) {
  kiln__buffer facts = {0};
  bool fresh = guest->trusts_worker || (guest->watched == keeper.worker.watched &&
                                        kiln__conclude(&keeper.worker.recorder, &facts));
  kiln__buffer_free(&facts);
  return fresh;
}

static void ask_to_reap(visit *ended) {
  kiln__buffer fields = {0};
  kiln__path pid;
  kiln__put_text(&fields, kiln__format(pid, "%d", ended->pid));
  kiln__worker_tell(&keeper.worker, "wait", kiln__read(kiln__view(&fields)));
  kiln__buffer_free(&fields);
  ended->stage = REAPING;
}

/* Takes the one next step, if there is one. The worker is asked one thing at a time. */
static bool advance(void) {
  visit *guest = first_at(QUEUED);
  if (keeper.worker.warmth == KILN__WARMING || first_at(FORKING) || first_at(REAPING)) return false;
  if (first_at(ENDED)) {
    ask_to_reap(first_at(ENDED));
  } else if (!guest) {
    return false;
  } else if (keeper.worker.warmth == KILN__NO_WORKER) {
    start_worker(guest);
  } else if (!suits(guest)) {
    if (first_at(RUNNING)) return false;
    EACH_VISIT each->trusts_worker = false;
    lose_worker();
  } else if (kiln__more(&guest->fields)) {
    kiln__worker_tell(&keeper.worker, "run", guest->fields);
    guest->stage = FORKING;
  } else {
    complete(guest);
  }
  return true;
}

static void kill_job(const visit *job) {
  if (job->pid <= 0) return;
  kill(-job->pid, SIGKILL);
  if (job->pidfd >= 0) syscall(SYS_pidfd_send_signal, job->pidfd, SIGKILL, NULL, 0);
}

static void hear(long number) {
  visit *forking = first_at(FORKING), *reaping = first_at(REAPING);
  keeper.worker.warmth = KILN__READY;
  if (reaping) {
    reaping->ending.status = (int)number;
    complete(reaping);
  } else if (forking) {
    forking->pid = (pid_t)number;
    forking->pidfd = number > 1 ? (int)syscall(SYS_pidfd_open, forking->pid, 0) : -1;
    forking->stage = RUNNING;
    if (forking->pidfd < 0)
      lose_worker();
    else if (forking->called_off)
      kill_job(forking);
  }
}

/* A job may make calls before the worker has said which process it is. */
static visit *owner_of(pid_t pid) {
  pid_t group = getpgid(pid);
  EACH_VISIT if (each->pid && each->pid == group) return each;
  visit *forking = first_at(FORKING);
  bool is_new = forking && !forking->pid && group != getpgrp() &&
                kiln__parent_of(group) == keeper.worker.process.pid;
  if (is_new) forking->pid = group;
  return is_new ? forking : NULL;
}

/* Looks before it reaps, while the process still has a group. */
static void follow_processes(void) {
  struct signalfd_siginfo signal;
  siginfo_t next = {0};
  (void)!read(keeper.signals, &signal, sizeof signal);
  for (; waitid(P_ALL, 0, &next, WEXITED | WNOHANG | WNOWAIT | __WALL) == 0 && next.si_pid;
       next.si_pid = 0) {
    visit *owner = owner_of(next.si_pid);
    kiln__process *worker = &keeper.worker.process;
    kiln__follow_one(worker, next.si_pid, owner ? &owner->recorder : &keeper.worker.recorder,
                     owner ? &owner->ending : &worker->ending);
    if (worker->has_ended) lose_worker();
  }
}

static bool admit(void) {
  visit *guest = kiln__allocate(sizeof *guest);
  kiln__job job;
  guest->pidfd = -1;
  TAILQ_INSERT_TAIL(&keeper.visits, guest, link);
  keeper.count++;
  if (!kiln__accept_call(STDIN_FILENO, &guest->call, &guest->question)) return false;
  kiln__reader in = kiln__read(kiln__view(&guest->question));
  kiln__bytes message = kiln__take_bytes(&in);
  kiln__take_list(&in);
  guest->watched = kiln__take_count(&in);
  guest->fields = kiln__take_list(&in);
  if (in.bad || !kiln__job_read(message, &job)) return false;
  guest->recorder.before.store = &keeper.store;
  guest->recorder.search_path = job.search_path;
  return true;
}

/* A worker that is keeping its last caller waiting may be hung. */
static void call_off(visit *guest) {
  bool is_waiting_on_worker = guest->stage == FORKING || guest->stage == REAPING ||
                              (keeper.worker.warmth == KILN__WARMING && keeper.count == 1);
  guest->called_off = true;
  kill_job(guest);
  if (guest->stage == QUEUED) dismiss(guest, (kiln__reply){.doubt = ""});
  if (is_waiting_on_worker) lose_worker();
}

static bool is_readable(int fd) {
  return poll(&(struct pollfd){fd, POLLIN, 0}, 1, 0) > 0;
}

/* Handles one change among the visits; another may follow from it. */
static void check_visits(void) {
  EACH_VISIT {
    if (each->stage == RUNNING && is_readable(each->pidfd)) {
      kill_job(each); /* whatever it left running */
      each->stage = ENDED;
    }
    if (!each->called_off && is_readable(each->call.socket)) {
      call_off(each);
      return;
    }
  }
}

/* One that closes its channel while warming up is about to exit, and its status is wanted. */
static void listen_to_worker(void) {
  long number;
  if (!kiln__worker_listen(&keeper.worker)) {
    close(keeper.worker.channel);
    keeper.worker.channel = -1;
    if (keeper.worker.warmth == KILN__READY) lose_worker();
  }
  while (kiln__worker_take_line(&keeper.worker, &number)) hear(number);
}

static bool serve_once(void) {
  enum { LINE, SIGNALS, CHANNEL, FIXED };
  struct pollfd *sources = kiln__allocate((FIXED + 2 * keeper.count) * sizeof *sources);
  size_t count = FIXED;
  sources[LINE] = (struct pollfd){STDIN_FILENO, POLLIN, 0};
  sources[SIGNALS] = (struct pollfd){keeper.signals, POLLIN, 0};
  sources[CHANNEL] = (struct pollfd){keeper.worker.warmth ? keeper.worker.channel : -1, POLLIN, 0};
  EACH_VISIT {
    if (!each->called_off) sources[count++] = (struct pollfd){each->call.socket, POLLIN, 0};
    if (each->stage == RUNNING) sources[count++] = (struct pollfd){each->pidfd, POLLIN, 0};
  }
  int ready = poll(sources, count, -1);
  if (sources[CHANNEL].revents) listen_to_worker();
  if (sources[SIGNALS].revents) follow_processes();
  if (ready > 1 || !sources[SIGNALS].revents) check_visits();
  bool open = !sources[LINE].revents || admit();
  bool only_traced = ready == 1 && sources[SIGNALS].revents && keeper.worker.warmth;
  free(sources);
  while (open && !only_traced && advance()) continue;
  return open;
}

int kiln__keeper_main(const char *folder, const char *helper) {
  static kiln__buffer log;
  sigset_t children;
  sigemptyset(&children);
  sigaddset(&children, SIGCHLD);
  sigprocmask(SIG_BLOCK, &children, NULL);
  keeper.signals = signalfd(-1, &children, SFD_CLOEXEC | SFD_NONBLOCK);
  TAILQ_INIT(&keeper.visits);
  if (keeper.signals < 0 || !kiln__store_open(&keeper.store, folder, helper)) return EXIT_FAILURE;
  while (serve_once()) continue;
  if (keeper.worker.warmth) kiln__worker_stop(&keeper.worker, &log);
  kiln__store_close(&keeper.store);
  return EXIT_SUCCESS;
}
