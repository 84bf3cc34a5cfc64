/* The supervisor's event loop. Each call moves through the stages below, as the worker answers and
 * as traced processes report their events. */
#include "runner/worker/supervisor.h"

#include "runner/uv_helpers.h"
#include "runner/worker/channel.h"
#include "runner/worker/worker.h"
#include "tracer/descendants.h"
#include "tracer/faults.h"

#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/queue.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { EXIT_MILLISECONDS = 1000 }; /* how long a worker that has closed its socket gets to exit */

static const kiln__outcome KILLED = {.status = W_EXITCODE(0, SIGKILL)};

typedef enum {
  QUEUED,  /* The call waits for the worker to be free. */
  FORKING, /* The worker has been sent "run", and has not yet answered with a pid. */
  RUNNING,
  ENDED,   /* The fork has exited. */
  REAPING, /* The worker has been sent "wait", and has not yet answered with a status. */
} call_stage;

/* One call from a job process, from its arrival to its reply. */
typedef struct worker_call {
  TAILQ_ENTRY(worker_call) link;
  kiln__call_fds fds;
  kiln__buffer message;
  kiln__call_request request; /* It points into `message`. */
  bool trusts_worker; /* The worker started after the call arrived, so it cannot be stale. */
  bool cancelled;
  call_stage stage;
  pid_t pid; /* the worker's fork that runs the step, or 0 */
  int pidfd;
  kiln__recorder recorder;
  kiln__outcome outcome;
} worker_call;

static struct {
  kiln__store store;
  kiln__worker worker;
  TAILQ_HEAD(, worker_call) calls;
  size_t call_count;
  int signals; /* a signalfd for SIGCHLD */
} supervisor;

/* Loops over the calls in order of arrival, as the variable `call`. The body may free it. */
#define FOR_EACH_CALL()                                                                            \
  for (worker_call *call = TAILQ_FIRST(&supervisor.calls), *next;                                  \
       call && (next = TAILQ_NEXT(call, link), true); call = next)

/* ---- Calls ---- */

static worker_call *first_at(call_stage stage) {
  FOR_EACH_CALL() {
    if (call->stage == stage) return call;
  }
  return NULL;
}

/* Queues the next call. Returns false if no caller is left. */
static bool accept_call(void) {
  kiln__job job;
  worker_call *call = kiln__allocate(sizeof *call);
  TAILQ_INSERT_TAIL(&supervisor.calls, call, link);
  supervisor.call_count++;
  call->pidfd = -1;
  if (!kiln__accept_call(STDIN_FILENO, &call->fds, &call->message)) return false;
  if (!kiln__call_request_read(kiln__view(&call->message), &call->request)) return false;
  if (!kiln__job_read(call->request.job, &job)) return false;
  call->recorder.before.store = &supervisor.store;
  call->recorder.search_path = job.search_path;
  return true;
}

/* Replies to a call, and frees it. */
static void end_call(worker_call *call, const kiln__call_reply *reply) {
  TAILQ_REMOVE(&supervisor.calls, call, link);
  supervisor.call_count--;
  kiln__reply_to_call(call->fds, reply);
  if (call->pidfd >= 0) close(call->pidfd);
  kiln__recorder_free(&call->recorder);
  kiln__buffer_free(&call->message);
  free(call);
}

/* Ends a call whose step has no result. `fault` says what the worker did wrong, or is "". */
static void fail_call(worker_call *call, kiln__outcome outcome, const char *fault,
                      const kiln__buffer *log) {
  end_call(call, &(kiln__call_reply){.outcome = outcome,
                                     .fault = fault,
                                     .uncacheable_reason = "",
                                     .manifest = kiln__text(""),
                                     .log = kiln__view(log)});
}

/* Kills a call's step, if it has started, and all that the step started. An untraced worker has no
 * process tree, so the step's descendants are found through /proc and its process group. */
static void kill_step(const worker_call *call) {
  if (call->pid <= 0) return;
  if (supervisor.worker.traced)
    kiln__kill_subtree(&supervisor.worker.tree, call->pid);
  else if (call->stage == RUNNING)
    kiln__kill_tree(call->pid);
  kill(-call->pid, SIGKILL);
  if (call->pidfd >= 0) syscall(SYS_pidfd_send_signal, call->pidfd, SIGKILL, NULL, 0);
}

static void distrust_worker(void) {
  FOR_EACH_CALL() {
    call->trusts_worker = false;
  }
}

/* Any trouble that the worker has met also affects each of its steps. */
static void inherit_worker_outcome(worker_call *call) {
  const kiln__outcome *inherited = &supervisor.worker.process.outcome;
  call->outcome.resists_tracing |= inherited->resists_tracing;
  if (!call->outcome.shortage) {
    call->outcome.shortage = inherited->shortage;
    call->outcome.is_short_elsewhere = inherited->is_short_elsewhere;
  }
  if (call->outcome.status) {
    kiln__note_failure(&call->recorder, &call->recorder);
    kiln__note_failure(&call->recorder, &supervisor.worker.recorder);
  }
}

/* Ends a call whose step has run. The manifest has the dependencies of the worker and the step. */
static void complete_call(worker_call *call) {
  kiln__worker *worker = &supervisor.worker;
  kiln__buffer manifest = {0};
  if (!kiln__worker_check_folder(worker)) distrust_worker();
  kiln__check_scratch(&(kiln__stop){.recorder = &call->recorder, .outcome = &call->outcome});
  inherit_worker_outcome(call);
  const char *uncacheable_reason = "";
  if (!kiln__recorder_finish(&worker->recorder, &manifest))
    uncacheable_reason = worker->recorder.uncacheable_reason;
  else if (!kiln__recorder_finish(&call->recorder, &manifest))
    uncacheable_reason = call->recorder.uncacheable_reason;
  end_call(call, &(kiln__call_reply){.outcome = call->outcome,
                                     .fault = "",
                                     .uncacheable_reason = uncacheable_reason,
                                     .manifest = kiln__view(&manifest),
                                     .log = kiln__text("")});
  kiln__buffer_free(&manifest);
}

/* ---- The worker's life ---- */

/* Stops the worker, and fails the calls that relied on it with its `fault`. If `fault` is "", they
 * are told that their steps were killed, and the runner retries them. */
static void drop_worker(const char *fault) {
  kiln__buffer log = {0};
  kiln__worker_read_log(&supervisor.worker, &log);
  kiln__outcome outcome = kiln__worker_stop(&supervisor.worker);
  if (!fault[0]) outcome = KILLED;
  FOR_EACH_CALL() {
    if (call->stage != QUEUED || call->trusts_worker) fail_call(call, outcome, fault, &log);
  }
  kiln__buffer_free(&log);
}

/* SIGKILL comes from outside, as when memory runs out, so it is not the worker's fault. */
static void on_worker_exit(void) {
  kiln__path fault = "";
  int status = supervisor.worker.process.outcome.status;
  if (supervisor.worker.state != KILN__READY)
    kiln__format(fault, "ended before it was ready");
  else if (WIFEXITED(status))
    kiln__format(fault, "exited with status %d after it was ready", WEXITSTATUS(status));
  else if (WTERMSIG(status) != SIGKILL)
    kiln__format(fault, "was ended by signal %d (%s)", WTERMSIG(status),
                 strsignal(WTERMSIG(status)));
  drop_worker(fault);
}

static void start_worker(const worker_call *first) {
  kiln__worker_start(&supervisor.worker, &supervisor.store, kiln__view(&first->message));
  FOR_EACH_CALL() {
    call->trusts_worker = call->request.traced == first->request.traced;
  }
  if (supervisor.worker.process.pid <= 0) on_worker_exit();
}

/* Whether the worker is traced as the call requires, and none of its dependencies has changed. */
static bool can_worker_serve(const worker_call *call) {
  if (call->trusts_worker) return true;
  if (call->request.traced != supervisor.worker.traced) return false;
  kiln__buffer manifest = {0};
  bool is_valid = kiln__recorder_finish(&supervisor.worker.recorder, &manifest);
  kiln__buffer_free(&manifest);
  return is_valid;
}

/* ---- Talking to the worker ---- */

static void ask_to_reap(worker_call *call) {
  kiln__buffer fields = {0};
  kiln__path pid;
  kiln__put_text(&fields, kiln__format(pid, "%d", call->pid));
  kiln__worker_send(&supervisor.worker, "wait", kiln__read(kiln__view(&fields)));
  kiln__buffer_free(&fields);
  call->stage = REAPING;
}

/* Moves one call forward, and returns false if none can move. The worker is asked only one thing at
 * a time, so that its answers need no ids. */
static bool advance(void) {
  if (supervisor.worker.state == KILN__STARTING || first_at(FORKING) || first_at(REAPING))
    return false;
  worker_call *call = first_at(ENDED);
  if (call) {
    ask_to_reap(call);
    return true;
  }
  call = first_at(QUEUED);
  if (!call) return false;
  if (supervisor.worker.state == KILN__NO_WORKER) {
    start_worker(call);
  } else if (!can_worker_serve(call)) {
    if (first_at(RUNNING)) return false; /* The stale worker first finishes its running steps. */
    distrust_worker();
    drop_worker("");
  } else if (kiln__more(&call->request.arguments)) {
    kiln__worker_send(&supervisor.worker, "run", call->request.arguments);
    call->stage = FORKING;
  } else {
    complete_call(call);
  }
  return true;
}

/* The number is a wait status if the worker was sent "wait", and a pid if it was sent "run". */
static void on_worker_answer(long number) {
  worker_call *call = first_at(REAPING);
  if (call) {
    call->outcome.status = (int)number;
    complete_call(call);
    return;
  }
  call = first_at(FORKING);
  if (!call) return;
  call->pid = (pid_t)number;
  call->pidfd = number > 1 ? (int)syscall(SYS_pidfd_open, call->pid, 0) : -1;
  call->stage = RUNNING;
  if (call->pidfd < 0)
    drop_worker("did not answer 'run' with the id of a process");
  else if (call->cancelled)
    kill_step(call);
}

/* A worker that closes its socket is about to exit. It is left to do so, to get its status. */
static void read_from_worker(void) {
  kiln__worker *worker = &supervisor.worker;
  if (!kiln__worker_receive(worker)) {
    close(worker->socket);
    worker->socket = -1;
  }
  for (;;) {
    long number;
    kiln__line line = kiln__worker_take_line(worker, &number);
    if (line == KILN__NO_LINE) return;
    if (line == KILN__NUMBER_LINE) on_worker_answer(number);
    if (line == KILN__WRONG_LINE)
      drop_worker(worker->state == KILN__READY ? "gave an answer that is not a number"
                                               : "wrote another line in place of 'ready'");
  }
}

/* ---- Tracing ---- */

/* Returns the call that a process works for, or NULL. A fork may make system calls before the
 * worker has reported its pid. By then it leads a process group, unlike a helper of the worker's
 * own. */
static worker_call *owner_of(pid_t pid, pid_t subtree) {
  FOR_EACH_CALL() {
    if (call->pid > 0 && (call->pid == subtree || call->pid == pid)) return call;
  }
  worker_call *forking = first_at(FORKING);
  if (!forking || forking->pid || subtree <= 0) return NULL;
  if (subtree != supervisor.worker.tree.newest_subtree || getpgid(subtree) != subtree) return NULL;
  forking->pid = subtree;
  return forking;
}

/* Handles one event of a process, and charges it to the process's call or else to the worker. How a
 * leftover process ends says nothing about any step, nor about the worker. */
static void follow(pid_t pid) {
  kiln__worker *worker = &supervisor.worker;
  pid_t subtree = kiln__subtree_of(&worker->tree, pid);
  worker_call *owner = owner_of(pid, subtree);
  if (owner)
    kiln__follow_one(&worker->process, pid, &owner->recorder, &owner->outcome);
  else if (subtree == KILN__TREE_ROOT)
    kiln__follow_one(&worker->process, pid, &worker->recorder, &worker->process.outcome);
  else
    kiln__follow_one(&worker->process, pid, &worker->recorder, &(kiln__outcome){0});
  kiln__process_tree_update(&worker->tree, pid, worker->process.born);
  if (worker->process.has_ended) on_worker_exit();
}

/* WNOWAIT leaves each process unreaped, so that /proc can still tell which subtree it is in. */
static void follow_processes(void) {
  struct signalfd_siginfo signal;
  (void)!read(supervisor.signals, &signal, sizeof signal);
  for (;;) {
    siginfo_t event = {0};
    if (waitid(P_ALL, 0, &event, WEXITED | WNOHANG | WNOWAIT | __WALL) != 0) return;
    if (!event.si_pid) return;
    follow(event.si_pid);
  }
}

/* ---- The event loop ---- */

/* The reply shows the worker's output if the call was waiting for the worker to start. */
static void cancel_queued_call(worker_call *call) {
  kiln__buffer log = {0};
  bool is_starting = supervisor.worker.state == KILN__STARTING;
  if (is_starting) kiln__worker_read_log(&supervisor.worker, &log);
  fail_call(call, KILLED, is_starting ? "had not said 'ready'" : "", &log);
  kiln__buffer_free(&log);
}

/* The worker is dropped too if it owes this call an answer, or if it is still starting and has no
 * other caller. Such a worker may be hung. */
static void cancel_call(worker_call *call) {
  bool owes_answer = call->stage == FORKING || call->stage == REAPING;
  bool starts_in_vain = supervisor.worker.state == KILN__STARTING && supervisor.call_count == 1;
  call->cancelled = true;
  kill_step(call);
  if (call->stage == QUEUED) cancel_queued_call(call);
  if (owes_answer || starts_in_vain) drop_worker("");
}

static bool is_readable(int fd) {
  return poll(&(struct pollfd){fd, POLLIN, 0}, 1, 0) > 0;
}

/* Notes the steps that have ended. It handles at most one cancellation, which may free any call. */
static void check_calls(void) {
  FOR_EACH_CALL() {
    if (call->stage == RUNNING && is_readable(call->pidfd)) {
      kill_step(call); /* This ends whatever the step left running. */
      call->stage = ENDED;
    }
    if (!call->cancelled && is_readable(call->fds.socket)) {
      cancel_call(call);
      return;
    }
  }
}

/* The first descriptors that are polled. Each call adds up to two more. */
enum { CHANNEL, SIGNALS, WORKER, FIXED_SOURCES };

static size_t list_sources(struct pollfd *sources) {
  bool has_worker = supervisor.worker.state != KILN__NO_WORKER;
  size_t count = FIXED_SOURCES;
  sources[CHANNEL] = (struct pollfd){STDIN_FILENO, POLLIN, 0};
  sources[SIGNALS] = (struct pollfd){supervisor.signals, POLLIN, 0};
  sources[WORKER] = (struct pollfd){has_worker ? supervisor.worker.socket : -1, POLLIN, 0};
  FOR_EACH_CALL() {
    if (!call->cancelled) sources[count++] = (struct pollfd){call->fds.socket, POLLIN, 0};
    if (call->stage == RUNNING) sources[count++] = (struct pollfd){call->pidfd, POLLIN, 0};
  }
  return count;
}

/* Waits for events and handles them. Returns false if no caller is left. */
static bool serve_once(void) {
  kiln__worker *worker = &supervisor.worker;
  struct pollfd *sources =
      kiln__allocate((FIXED_SOURCES + 2 * supervisor.call_count) * sizeof *sources);
  bool is_exiting = worker->state == KILN__READY && worker->socket < 0;
  int ready = poll(sources, list_sources(sources), is_exiting ? EXIT_MILLISECONDS : -1);
  bool has_call = sources[CHANNEL].revents;
  bool has_signal = sources[SIGNALS].revents;
  bool has_answer = sources[WORKER].revents;
  free(sources);
  if (ready == 0) drop_worker("closed its channel");
  if (has_answer) read_from_worker();
  if (has_signal) follow_processes();
  /* Most wake-ups are only for a traced system call. They move no call, and must be quick. */
  bool only_traced = has_signal && ready == 1;
  if (only_traced && worker->state != KILN__NO_WORKER) return true;
  if (!only_traced) check_calls();
  if (has_call && !accept_call()) return false;
  while (advance()) continue;
  return true;
}

int kiln__supervisor_main(const char *folder, const char *helper) {
  sigset_t children;
  sigemptyset(&children);
  sigaddset(&children, SIGCHLD);
  sigprocmask(SIG_BLOCK, &children, NULL);
  supervisor.signals = signalfd(-1, &children, SFD_CLOEXEC | SFD_NONBLOCK);
  TAILQ_INIT(&supervisor.calls);
  if (supervisor.signals < 0 || !kiln__store_open(&supervisor.store, folder, helper))
    return EXIT_FAILURE;
  while (serve_once()) continue;
  if (supervisor.worker.state != KILN__NO_WORKER) kiln__worker_stop(&supervisor.worker);
  kiln__store_close(&supervisor.store);
  return EXIT_SUCCESS;
}
