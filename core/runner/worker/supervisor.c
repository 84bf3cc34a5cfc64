#include "runner/worker/supervisor.h"

#include "runner/streams.h"
#include "runner/worker/call.h"

#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { EXIT_MILLISECONDS = 1000 }; /* for a worker that has closed its channel */

static const kiln__outcome KILLED = {.status = W_EXITCODE(0, SIGKILL)};

typedef kiln__visit visit;

static struct {
  kiln__store store;
  kiln__worker worker;
  TAILQ_HEAD(, kiln__visit) visits;
  size_t count;
  int signals;
} keeper;

/* Names each `each`, which the body may dismiss. */
#define EACH_VISIT                                                                                 \
  for (visit *each = TAILQ_FIRST(&keeper.visits), *next;                                           \
       each && (next = TAILQ_NEXT(each, link), true); each = next)

static visit *first_at(kiln__stage wanted) {
  EACH_VISIT if (each->stage == wanted) return each;
  return NULL;
}

static void dismiss(visit *done, kiln__reply reply) {
  TAILQ_REMOVE(&keeper.visits, done, link);
  keeper.count--;
  kiln__visit_end(done, &reply);
}

static void distrust_worker(void) {
  EACH_VISIT each->trusts_worker = false;
}

static void complete(visit *done) {
  kiln__buffer manifest = {0};
  if (!kiln__worker_check_folder(&keeper.worker)) distrust_worker();
  dismiss(done, kiln__visit_result(done, &keeper.worker, &manifest));
  kiln__buffer_free(&manifest);
}

/* Those who relied on it are told its fault. If it had none, they are told that they were killed,
 * and the runner tries them again. */
static void lose_worker(const char *fault) {
  kiln__buffer log = {0};
  kiln__worker_read_log(&keeper.worker, &log);
  kiln__outcome outcome = kiln__worker_stop(&keeper.worker);
  if (!fault[0]) outcome = KILLED;
  EACH_VISIT {
    if (each->stage != KILN__QUEUED || each->trusts_worker)
      dismiss(each, (kiln__reply){outcome, fault, "", kiln__text(""), kiln__view(&log)});
  }
  kiln__buffer_free(&log);
}

/* SIGKILL comes from outside, as when memory runs short, and is no fault of the worker's. */
static void mourn_worker(void) {
  kiln__path fault = "";
  int status = keeper.worker.process.outcome.status;
  if (keeper.worker.warmth != KILN__READY)
    kiln__format(fault, "ended before it was ready");
  else if (WIFEXITED(status))
    kiln__format(fault, "exited with status %d after it was ready", WEXITSTATUS(status));
  else if (WTERMSIG(status) != SIGKILL)
    kiln__format(fault, "was ended by signal %d (%s)", WTERMSIG(status),
                 strsignal(WTERMSIG(status)));
  lose_worker(fault);
}

static void start_worker(const visit *first) {
  kiln__worker_start(&keeper.worker, &keeper.store, kiln__view(&first->question), first->traced);
  EACH_VISIT each->trusts_worker = each->traced == first->traced;
  if (keeper.worker.process.pid <= 0) mourn_worker();
}

static bool suits(const visit *guest) {
  kiln__buffer manifest = {0};
  bool fresh = guest->trusts_worker || (guest->traced == keeper.worker.traced &&
                                        kiln__conclude(&keeper.worker.recorder, &manifest));
  kiln__buffer_free(&manifest);
  return fresh;
}

static void ask_to_reap(visit *ended) {
  kiln__buffer fields = {0};
  kiln__path pid;
  kiln__put_text(&fields, kiln__format(pid, "%d", ended->pid));
  kiln__worker_tell(&keeper.worker, "wait", kiln__read(kiln__view(&fields)));
  kiln__buffer_free(&fields);
  ended->stage = KILN__REAPING;
}

/* Takes the one next step, if there is one. The worker is asked one thing at a time. */
static bool advance(void) {
  visit *guest = first_at(KILN__QUEUED);
  if (keeper.worker.warmth == KILN__WARMING || first_at(KILN__FORKING) || first_at(KILN__REAPING))
    return false;
  if (first_at(KILN__ENDED)) {
    ask_to_reap(first_at(KILN__ENDED));
  } else if (!guest) {
    return false;
  } else if (keeper.worker.warmth == KILN__NO_WORKER) {
    start_worker(guest);
  } else if (!suits(guest)) {
    if (first_at(KILN__RUNNING)) return false;
    distrust_worker();
    lose_worker("");
  } else if (kiln__more(&guest->fields)) {
    kiln__worker_tell(&keeper.worker, "run", guest->fields);
    guest->stage = KILN__FORKING;
  } else {
    complete(guest);
  }
  return true;
}

static void hear(long number) {
  visit *forking = first_at(KILN__FORKING), *reaping = first_at(KILN__REAPING);
  if (reaping) {
    reaping->outcome.status = (int)number;
    complete(reaping);
  } else if (forking) {
    forking->pid = (pid_t)number;
    forking->pidfd = number > 1 ? (int)syscall(SYS_pidfd_open, forking->pid, 0) : -1;
    forking->stage = KILN__RUNNING;
    if (forking->pidfd < 0)
      lose_worker("did not answer 'run' with the id of a process");
    else if (forking->called_off)
      kiln__visit_kill(forking, &keeper.worker);
  }
}

/* A job may make calls before the worker has said which process it is. It leads a group by then,
 * which tells it from a helper of the worker's own. */
static visit *owner_of(pid_t pid, pid_t branch) {
  EACH_VISIT if (each->pid > 0 && (each->pid == branch || each->pid == pid)) return each;
  visit *forking = first_at(KILN__FORKING);
  bool is_new = forking && !forking->pid && branch > 0 &&
                branch == keeper.worker.lineage.newest_branch && getpgid(branch) == branch;
  if (is_new) forking->pid = branch;
  return is_new ? forking : NULL;
}

/* How a job's leftovers end says nothing of the job, nor of the worker. */
static void follow(pid_t pid) {
  kiln__worker *worker = &keeper.worker;
  pid_t branch = kiln__branch_of(&worker->lineage, pid);
  visit *owner = owner_of(pid, branch);
  kiln__outcome ignored = {0};
  kiln__outcome *unowned = branch == KILN__TRUNK ? &worker->process.outcome : &ignored;
  kiln__follow_one(&worker->process, pid, owner ? &owner->recorder : &worker->recorder,
                   owner ? &owner->outcome : unowned);
  kiln__lineage_update(&worker->lineage, pid, worker->process.born);
  if (worker->process.has_ended) mourn_worker();
}

/* Looks before it reaps, while the process can still be placed. */
static void follow_processes(void) {
  struct signalfd_siginfo signal;
  siginfo_t next = {0};
  (void)!read(keeper.signals, &signal, sizeof signal);
  for (; waitid(P_ALL, 0, &next, WEXITED | WNOHANG | WNOWAIT | __WALL) == 0 && next.si_pid;
       next.si_pid = 0)
    follow(next.si_pid);
}

static bool admit(void) {
  visit *guest = kiln__allocate(sizeof *guest);
  TAILQ_INSERT_TAIL(&keeper.visits, guest, link);
  keeper.count++;
  return kiln__visit_accept(guest, STDIN_FILENO, &keeper.store);
}

static void turn_away(visit *queued) {
  kiln__buffer log = {0};
  bool is_warming = keeper.worker.warmth == KILN__WARMING;
  if (is_warming) kiln__worker_read_log(&keeper.worker, &log);
  dismiss(queued, (kiln__reply){KILLED, is_warming ? "had not said 'ready'" : "", "",
                                kiln__text(""), kiln__view(&log)});
  kiln__buffer_free(&log);
}

/* A worker that is keeping its last caller waiting may be hung. */
static void call_off(visit *guest) {
  bool is_waiting_on_worker = guest->stage == KILN__FORKING || guest->stage == KILN__REAPING ||
                              (keeper.worker.warmth == KILN__WARMING && keeper.count == 1);
  guest->called_off = true;
  kiln__visit_kill(guest, &keeper.worker);
  if (guest->stage == KILN__QUEUED) turn_away(guest);
  if (is_waiting_on_worker) lose_worker("");
}

static bool is_readable(int fd) {
  return poll(&(struct pollfd){fd, POLLIN, 0}, 1, 0) > 0;
}

/* Handles one change among the visits; another may follow from it. */
static void check_visits(void) {
  EACH_VISIT {
    if (each->stage == KILN__RUNNING && is_readable(each->pidfd)) {
      kiln__visit_kill(each, &keeper.worker); /* whatever it left running */
      each->stage = KILN__ENDED;
    }
    if (!each->called_off && is_readable(each->call.socket)) {
      call_off(each);
      return;
    }
  }
}

/* One that closes its channel is about to exit, and its status is wanted. */
static void listen_to_worker(void) {
  long number;
  if (!kiln__worker_listen(&keeper.worker)) {
    close(keeper.worker.channel);
    keeper.worker.channel = -1;
  }
  for (kiln__line line; (line = kiln__worker_take_line(&keeper.worker, &number));) {
    if (line == KILN__NUMBER_LINE) hear(number);
    if (line == KILN__WRONG_LINE)
      lose_worker(keeper.worker.warmth == KILN__READY ? "gave an answer that is not a number"
                                                      : "wrote another line in place of 'ready'");
  }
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
    if (each->stage == KILN__RUNNING) sources[count++] = (struct pollfd){each->pidfd, POLLIN, 0};
  }
  bool is_leaving = keeper.worker.warmth == KILN__READY && keeper.worker.channel < 0;
  int ready = poll(sources, count, is_leaving ? EXIT_MILLISECONDS : -1);
  if (ready == 0) lose_worker("closed its channel");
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
  sigset_t children;
  sigemptyset(&children);
  sigaddset(&children, SIGCHLD);
  sigprocmask(SIG_BLOCK, &children, NULL);
  keeper.signals = signalfd(-1, &children, SFD_CLOEXEC | SFD_NONBLOCK);
  TAILQ_INIT(&keeper.visits);
  if (keeper.signals < 0 || !kiln__store_open(&keeper.store, folder, helper)) return EXIT_FAILURE;
  while (serve_once()) continue;
  if (keeper.worker.warmth) kiln__worker_stop(&keeper.worker);
  kiln__store_close(&keeper.store);
  return EXIT_SUCCESS;
}
