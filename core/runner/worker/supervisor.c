/* The supervisor's event loop. It moves each call (calls.h) forward as the workers answer, and as
 * traced processes report their events. */
#include "runner/worker/supervisor.h"

#include "base/procfs.h"
#include "runner/uv_helpers.h"
#include "runner/worker/children.h"
#include "runner/worker/spares.h"
#include "tracer/descendants.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { EXIT_MILLISECONDS = 1000 }; /* how long a worker that has closed its socket gets to exit */
enum { EVENTS_PER_TURN = 16 };     /* A burst of stops must not keep the calls waiting. */
enum { CHECK_MILLISECONDS = 5 };   /* how often /proc is asked whether a fork has exited */

static int signals; /* a signalfd for SIGCHLD */
static bool is_in_burst;
static bool has_seen_exit; /* A traced fork has exited since the calls were last checked. */

/* ---- The root worker's life ---- */

/* Stops the worker, and fails the calls that relied on it with its `fault`. If `fault` is "", they
 * are told that their steps were killed, and the runner retries them. */
static void drop_worker(const char *fault) {
  kiln__buffer log = {0};
  kiln__worker_read_log(&kiln__supervisor.worker, &log);
  for (kiln__call *child = kiln__first_child_of_root(); child;
       child = kiln__first_child_of_root()) {
    kiln__release_calls(child, false);
    kiln__kill_step(child);
    kiln__free_call(child);
  }
  kiln__outcome outcome = kiln__worker_stop(&kiln__supervisor.worker);
  if (!fault[0]) outcome = KILN__KILLED_OUTCOME;
  KILN__FOR_EACH_CALL() {
    if (call->stage != KILN__QUEUED || call->trusts_worker)
      kiln__fail_call(call, outcome, fault, &log);
  }
  kiln__buffer_free(&log);
}

/* SIGKILL comes from outside, as when memory runs out, so it is not the worker's fault. */
static void on_worker_exit(void) {
  kiln__path fault = "";
  int status = kiln__supervisor.worker.process.outcome.status;
  if (kiln__supervisor.worker.state != KILN__READY)
    kiln__format(fault, "ended before it was ready");
  else if (WIFEXITED(status))
    kiln__format(fault, "exited with status %d after it was ready", WEXITSTATUS(status));
  else if (WTERMSIG(status) != SIGKILL)
    kiln__format(fault, "was ended by signal %d (%s)", WTERMSIG(status),
                 strsignal(WTERMSIG(status)));
  drop_worker(fault);
}

static void start_worker(const kiln__call *first) {
  kiln__worker_start(&kiln__supervisor.worker, &kiln__supervisor.store,
                     kiln__view(&first->message));
  KILN__FOR_EACH_CALL() {
    call->trusts_worker = call->request.traced == first->request.traced;
  }
  if (kiln__supervisor.worker.process.pid <= 0) on_worker_exit();
}

/* Whether the worker is traced as the call requires, and none of its dependencies has changed. */
static bool can_worker_serve(const kiln__call *call) {
  if (call->trusts_worker) return true;
  return call->request.traced == kiln__supervisor.worker.traced &&
         kiln__worker_update_manifest(&kiln__supervisor.worker);
}

static bool has_running_step(void) {
  KILN__FOR_EACH_CALL() {
    if (call->stage == KILN__RUNNING && !call->child && !call->is_spare) return true;
  }
  return false;
}

/* ---- Talking to the workers ---- */

/* Sends a message to a call's worker, and moves the call on. A root that does not take the message
 * is treated as one that has closed its socket. */
static void ask(kiln__call *call, const char *verb, kiln__reader fields, kiln__call_stage stage) {
  call->stage = stage;
  if (kiln__worker_send(kiln__worker_of(call->server)->requests, verb, fields)) return;
  if (call->server)
    kiln__kill_child(call->server);
  else
    shutdown(kiln__supervisor.worker.requests, SHUT_RDWR);
}

static void ask_to_reap(kiln__call *call) {
  kiln__buffer fields = {0};
  kiln__path pid;
  kiln__put_text(&fields, kiln__format(pid, "%d", call->pid));
  ask(call, "wait", kiln__read(kiln__view(&fields)), KILN__REAPING);
  kiln__buffer_free(&fields);
}

/* Returns the first queued call that is not waiting for a child worker to load, or NULL. */
static kiln__call *next_queued(void) {
  KILN__FOR_EACH_CALL() {
    bool waits = call->server && kiln__worker_of(call->server)->state != KILN__READY;
    if (call->stage == KILN__QUEUED && !waits) return call;
  }
  return NULL;
}

/* Moves a queued call forward, and returns false if it cannot move yet. */
static bool advance_queued(kiln__call *call) {
  if (kiln__supervisor.worker.state == KILN__NO_WORKER) {
    start_worker(call);
  } else if (call->child) {
    ask(call, "preload", kiln__read(kiln__view(&call->child->fields)), KILN__FORKING);
  } else if (call->server && !kiln__is_child_current(call->server, call)) {
    kiln__leave_stale_child(call);
  } else if (!call->server && !can_worker_serve(call)) {
    if (has_running_step()) return false; /* The stale worker first finishes its running steps. */
    kiln__distrust_root();
    drop_worker("");
  } else if (kiln__more(&call->preloads)) {
    kiln__descend(call);
  } else if (kiln__more(&call->request.arguments)) {
    if (!kiln__run_in_spare(call)) ask(call, "run", call->request.arguments, KILN__FORKING);
  } else {
    kiln__complete_call(call);
  }
  return true;
}

/* Moves one call forward, and returns false if none can move. The workers are asked only one thing
 * at a time between them, so that their answers need no ids. */
static bool advance(void) {
  if (kiln__supervisor.worker.state == KILN__STARTING || kiln__asked_call()) return false;
  kiln__call *ended = kiln__first_call_at(KILN__ENDED);
  if (ended) {
    ask_to_reap(ended);
    return true;
  }
  kiln__call *queued = next_queued();
  if (queued) return advance_queued(queued);
  kiln__call *unwanted = kiln__unwanted_child();
  if (unwanted && unwanted->stage == KILN__BURIED)
    kiln__free_call(unwanted);
  else if (unwanted)
    kiln__kill_child(unwanted);
  return unwanted != NULL;
}

/* The number is a wait status if the worker was sent "wait", and otherwise a pid. */
static void on_answer(const kiln__call *server, long number) {
  kiln__call *call = kiln__asked_call();
  if (!call || call->server != server) return;
  if (call->stage == KILN__REAPING) {
    call->outcome.status = (int)number;
    if (!call->child && !call->is_spare) {
      kiln__complete_call(call);
    } else if (call->child && call->child->is_tombstone) {
      call->stage = KILN__BURIED;
      call->pid = 0;
    } else {
      kiln__free_call(call);
    }
    return;
  }
  call->pid = (pid_t)number;
  call->pidfd = number > 1 ? (int)syscall(SYS_pidfd_open, call->pid, 0) : -1;
  call->stage = KILN__RUNNING;
  if (call->pidfd < 0 && (number <= 1 || kill(call->pid, 0) != 0))
    drop_worker("did not answer 'run' with the id of a process");
  else if (call->pidfd < 0 && !kiln__has_procfs())
    drop_worker("cannot be supervised with neither pidfd_open nor /proc");
  else if (call->cancelled)
    kiln__kill_step(call);
}

/* A root that closes its socket is about to exit. It is left to do so, to get its status. */
static void read_from_root(void) {
  kiln__worker *worker = &kiln__supervisor.worker;
  kiln__worker_receive(worker);
  for (;;) {
    kiln__line line = kiln__worker_take_line(worker);
    if (line.kind == KILN__NO_LINE) return;
    if (line.kind == KILN__READY_LINE)
      kiln__process_tree_note_ready(&worker->tree, KILN__TREE_ROOT);
    else if (line.kind == KILN__NUMBER_LINE)
      on_answer(NULL, line.number);
    else if (line.kind == KILN__WRONG_LINE || !kiln__note_done(line))
      drop_worker(worker->state == KILN__READY ? "gave an answer that is not a number"
                                               : "wrote another line in place of 'ready'");
  }
}

/* Only one line is taken, since a child owes no more than one, and an answer may free any call. */
static void read_from_child(kiln__call *server) {
  kiln__worker *worker = kiln__worker_of(server);
  kiln__worker_receive(worker);
  kiln__line line = kiln__worker_take_line(worker);
  if (line.kind == KILN__WRONG_LINE || line.kind == KILN__DONE_LINE || worker->answers < 0)
    kiln__kill_child(server);
  else if (line.kind == KILN__READY_LINE)
    kiln__note_child_ready(server);
  else if (line.kind == KILN__NUMBER_LINE)
    on_answer(server, line.number);
}

/* ---- Tracing ---- */

/* Returns the call that a process works for, or NULL. A fork may make system calls before the
 * worker has reported its pid. By then it leads a process group, unlike a helper of the worker's
 * own. */
static kiln__call *owner_of(pid_t pid, pid_t subtree) {
  KILN__FOR_EACH_CALL() {
    if (call->pid > 0 && (call->pid == subtree || call->pid == pid)) return call;
  }
  kiln__call *forking = kiln__first_call_at(KILN__FORKING);
  if (!forking || forking->pid || subtree <= 0) return NULL;
  if (subtree != kiln__supervisor.worker.tree.newest_subtree || getpgid(subtree) != subtree)
    return NULL;
  forking->pid = subtree;
  return forking;
}

/* Handles one event of a process, and charges it to the process's call or else to the worker. How a
 * leftover process ends says nothing about any step, nor about the worker. */
static void follow(pid_t pid) {
  kiln__worker *worker = &kiln__supervisor.worker;
  pid_t subtree = kiln__subtree_of(&worker->tree, pid);
  kiln__call *owner = owner_of(pid, subtree);
  if (owner && owner->child)
    kiln__follow_one(&worker->process, pid, &kiln__worker_of(owner)->recorder, &owner->outcome);
  else if (owner)
    kiln__follow_one(&worker->process, pid, &owner->recorder, &owner->outcome);
  else if (subtree == KILN__TREE_ROOT)
    kiln__follow_one(&worker->process, pid, &worker->recorder, &worker->process.outcome);
  else
    kiln__follow_one(&worker->process, pid, &worker->recorder, &(kiln__outcome){0});
  has_seen_exit |= owner && owner->pid == pid && owner->pidfd < 0 && !kiln__can_wait_for(pid);
  kiln__process_tree_update(&worker->tree, pid, worker->process.born);
  if (worker->process.has_ended) on_worker_exit();
}

static bool has_several_steps(void) {
  int count = 0;
  KILN__FOR_EACH_CALL() {
    count += !call->is_spare && !call->child;
  }
  return count > 1;
}

/* Handles some events, and returns whether more are waiting. WNOWAIT leaves each process unreaped,
 * so that /proc can still tell which subtree it is in. */
static bool follow_processes(void) {
  kiln__worker *worker = &kiln__supervisor.worker;
  struct signalfd_siginfo signal;
  (void)!read(signals, &signal, sizeof signal);
  worker->affinity.is_shared = has_several_steps();
  for (int handled = 0; handled < EVENTS_PER_TURN;) {
    siginfo_t event = {0};
    if (waitid(P_ALL, 0, &event, WEXITED | WNOHANG | WNOWAIT | __WALL) != 0) return false;
    if (event.si_pid) {
      follow(event.si_pid);
      handled++;
    } else if (!kiln__burst_goes_on(&worker->process)) {
      return false;
    }
  }
  return true;
}

/* ---- The event loop ---- */

/* The reply shows the worker's output if the call was waiting for the worker to start. */
static void cancel_queued_call(kiln__call *call) {
  kiln__buffer log = {0};
  bool is_starting = kiln__supervisor.worker.state == KILN__STARTING;
  if (is_starting) kiln__worker_read_log(&kiln__supervisor.worker, &log);
  kiln__fail_call(call, KILN__KILLED_OUTCOME, is_starting ? "had not said 'ready'" : "", &log);
  kiln__buffer_free(&log);
}

/* The worker is dropped too if this call is waiting for its answer, or if it is still starting and
 * has no other caller. Such a worker may be hung. */
static void cancel_call(kiln__call *call) {
  const kiln__call *asked = kiln__asked_call();
  bool owes_answer = asked && (asked == call || (asked->child && call->stage == KILN__QUEUED));
  bool starts_in_vain =
      kiln__supervisor.worker.state == KILN__STARTING && kiln__supervisor.call_count == 1;
  call->cancelled = true;
  kiln__kill_step(call);
  if (call->stage == KILN__QUEUED) cancel_queued_call(call);
  if (owes_answer || starts_in_vain) drop_worker("");
}

static bool is_readable(int fd) {
  return fd >= 0 && poll(&(struct pollfd){fd, POLLIN, 0}, 1, 0) > 0;
}

/* Returns the descriptor on which a caller cancels or a child worker answers, or -1. */
static int source_of(const kiln__call *call) {
  if (call->cancelled) return -1;
  if (!call->child) return call->fds.socket;
  const kiln__call *asked = kiln__asked_call();
  bool is_loading = call->stage == KILN__RUNNING && call->child->worker.state == KILN__STARTING;
  return is_loading || (asked && asked->server == call) ? call->child->worker.answers : -1;
}

/* Without a pidfd, the supervisor learns of a fork's exit as its tracer, or else from /proc. The
 * pid cannot be reused meanwhile, since the worker reaps the fork only when it is asked to. */
static bool has_fork_exited(const kiln__call *call) {
  if (call->pidfd >= 0) return is_readable(call->pidfd);
  return kiln__supervisor.worker.traced ? !kiln__can_wait_for(call->pid)
                                        : kiln__has_exited(call->pid);
}

/* Whether a fork could exit without waking the supervisor. */
static bool has_silent_fork(void) {
  if (kiln__supervisor.worker.traced) return false;
  KILN__FOR_EACH_CALL() {
    if (call->stage == KILN__RUNNING && call->pidfd < 0) return true;
  }
  return false;
}

/* Notes that a call's fork has ended. A child worker that failed to load leaves a tombstone. */
static void on_fork_exit(kiln__call *call) {
  kiln__child *child = call->child;
  if (child && !call->cancelled) {
    child->is_tombstone = child->worker.state != KILN__READY;
    kiln__release_calls(call, child->is_tombstone);
  }
  kiln__kill_step(call); /* This ends whatever the fork left running. */
  call->stage = KILN__ENDED;
}

/* Handles one event of a call, which may free any call. Returns false if there is none. */
static bool check_calls(void) {
  KILN__FOR_EACH_CALL() {
    if (call->stage == KILN__RUNNING && has_fork_exited(call))
      on_fork_exit(call);
    else if (call->stage == KILN__RUNNING && call->is_done)
      kiln__answer_done(call);
    else if (!is_readable(source_of(call)))
      continue;
    else if (call->child)
      read_from_child(call);
    else
      cancel_call(call);
    return true;
  }
  return false;
}

/* The first descriptors that are polled. Each call adds up to two more. */
enum { CHANNEL, SIGNALS, WORKER, FIXED_SOURCES };

static size_t list_sources(struct pollfd *sources) {
  bool has_worker = kiln__supervisor.worker.state != KILN__NO_WORKER;
  size_t count = FIXED_SOURCES;
  sources[CHANNEL] = (struct pollfd){STDIN_FILENO, POLLIN, 0};
  sources[SIGNALS] = (struct pollfd){signals, POLLIN, 0};
  sources[WORKER] = (struct pollfd){has_worker ? kiln__supervisor.worker.answers : -1, POLLIN, 0};
  KILN__FOR_EACH_CALL() {
    sources[count++] = (struct pollfd){source_of(call), POLLIN, 0};
    if (call->stage == KILN__RUNNING) sources[count++] = (struct pollfd){call->pidfd, POLLIN, 0};
  }
  return count;
}

/* Waits for events and handles them. Returns false if no caller is left. */
static bool serve_once(void) {
  kiln__worker *worker = &kiln__supervisor.worker;
  struct pollfd *sources =
      kiln__allocate((FIXED_SOURCES + 2 * kiln__supervisor.call_count) * sizeof *sources);
  bool is_exiting = worker->state == KILN__READY && worker->answers < 0;
  bool must_check = !is_exiting && has_silent_fork();
  int timeout = must_check ? CHECK_MILLISECONDS : -1;
  if (is_exiting) timeout = EXIT_MILLISECONDS;
  int ready = poll(sources, list_sources(sources), is_in_burst ? 0 : timeout);
  bool has_call = sources[CHANNEL].revents;
  bool has_signal = sources[SIGNALS].revents;
  bool has_answer = sources[WORKER].revents;
  free(sources);
  if (is_exiting && ready == 0 && !is_in_burst) drop_worker("closed its channel");
  if (has_answer) read_from_root();
  if (has_signal || is_in_burst) is_in_burst = follow_processes();
  /* Most wake-ups are only for a traced system call. They move no call, and must be quick. */
  bool only_traced = ready == (has_signal ? 1 : 0) && !has_seen_exit && !must_check;
  if (only_traced && worker->state != KILN__NO_WORKER) return true;
  has_seen_exit = false;
  while (check_calls()) continue;
  if (has_call && !kiln__queue_next_call()) return false;
  while (advance()) continue;
  return true;
}

int kiln__supervisor_main(const char *folder, const char *helper) {
  sigset_t children;
  sigemptyset(&children);
  sigaddset(&children, SIGCHLD);
  sigprocmask(SIG_BLOCK, &children, NULL);
  signals = signalfd(-1, &children, SFD_CLOEXEC | SFD_NONBLOCK);
  TAILQ_INIT(&kiln__supervisor.calls);
  if (signals < 0 || !kiln__store_open(&kiln__supervisor.store, folder, helper))
    return EXIT_FAILURE;
  while (serve_once()) continue;
  if (kiln__supervisor.worker.state != KILN__NO_WORKER) drop_worker("");
  kiln__store_close(&kiln__supervisor.store);
  return EXIT_SUCCESS;
}
