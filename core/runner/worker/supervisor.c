/* The supervisor's event loop. Each call moves through the stages below, as the worker answers and
 * as traced processes report their events. */
#include "runner/worker/supervisor.h"

#include "base/clock.h"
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
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { EXIT_MILLISECONDS = 1000 }; /* how long a worker that has closed its socket gets to exit */
enum { CHILDREN_MAX = 32 };        /* how many child workers are kept */
/* When children must go, each second that one took to load makes up for this many of disuse. */
enum { COST_WEIGHT = 100 };

static const kiln__outcome KILLED = {.status = W_EXITCODE(0, SIGKILL)};

typedef enum {
  QUEUED,  /* The call waits for the worker to be free. */
  FORKING, /* The worker has been asked to fork, and has not yet answered with a pid. */
  RUNNING,
  ENDED,   /* The fork has exited. */
  REAPING, /* The worker has been sent "wait", and has not yet answered with a status. */
  BURIED,  /* The call is the tombstone of a child worker, and has no process. */
} call_stage;

/* What a call has if its fork is a child worker. */
typedef struct {
  kiln__worker worker;
  kiln__digest preload;
  kiln__buffer fields; /* those of its "preload" message */
  double born;
  double last_use;   /* when a call last came to it */
  double cost;       /* the seconds that it took to load */
  bool is_retired;   /* No further call may come to it. */
  bool is_tombstone; /* It was of no use, so calls skip its preload until it is stale. */
} child_worker;

/* One call from a job process, from its arrival to its reply. A child worker is also a fork that
 * is traced, killed and reaped, so it is kept as a call that has no caller. */
typedef struct worker_call {
  TAILQ_ENTRY(worker_call) link;
  kiln__call_fds fds;
  kiln__buffer message;
  kiln__call_request request; /* It points into `message`. */
  uint64_t number;            /* Calls are numbered in order of arrival. */
  kiln__reader preloads;      /* those that the call has yet to go through */
  struct worker_call *server; /* the child worker that the call has come to, or NULL for the root */
  child_worker *child;        /* NULL if the call is a job's */
  bool trusts_worker;         /* The root started after the call arrived, so it cannot be stale. */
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
  uint64_t calls_made;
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

/* Returns the call whose worker owes an answer, or NULL. */
static worker_call *asked_call(void) {
  worker_call *forking = first_at(FORKING);
  return forking ? forking : first_at(REAPING);
}

static kiln__worker *worker_of(worker_call *server) {
  return server ? &server->child->worker : &supervisor.worker;
}

static worker_call *new_call(void) {
  worker_call *call = kiln__allocate(sizeof *call);
  TAILQ_INSERT_TAIL(&supervisor.calls, call, link);
  supervisor.call_count++;
  supervisor.calls_made++;
  call->number = supervisor.calls_made;
  call->fds = (kiln__call_fds){.memfd = -1, .socket = -1};
  call->pidfd = -1;
  return call;
}

/* Queues the next call. Returns false if no caller is left. Nothing would show that an untraced
 * child worker is stale, so an untraced call has no preloads. */
static bool accept_call(void) {
  kiln__job job;
  worker_call *call = new_call();
  if (!kiln__accept_call(STDIN_FILENO, &call->fds, &call->message)) return false;
  if (!kiln__call_request_read(kiln__view(&call->message), &call->request)) return false;
  if (!kiln__job_read(call->request.job, &job)) return false;
  call->recorder.before.store = &supervisor.store;
  call->recorder.search_path = job.search_path;
  call->recorder.noise = job.noise;
  if (call->request.traced) call->preloads = call->request.preloads;
  return true;
}

static void free_call(worker_call *call) {
  TAILQ_REMOVE(&supervisor.calls, call, link);
  supervisor.call_count--;
  if (call->pidfd >= 0) close(call->pidfd);
  if (call->child) {
    kiln__worker_free(&call->child->worker);
    kiln__buffer_free(&call->child->fields);
    free(call->child);
  }
  kiln__recorder_free(&call->recorder);
  kiln__buffer_free(&call->message);
  free(call);
}

/* Replies to a call, and frees it. */
static void end_call(worker_call *call, const kiln__call_reply *reply) {
  kiln__reply_to_call(call->fds, reply);
  free_call(call);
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

/* Any trouble that a worker has met also affects each of its steps. */
static void inherit_outcome(worker_call *call, worker_call *server) {
  const kiln__outcome *inherited = server ? &server->outcome : &supervisor.worker.process.outcome;
  call->outcome.resists_tracing |= inherited->resists_tracing;
  if (!call->outcome.shortage) {
    call->outcome.shortage = inherited->shortage;
    call->outcome.is_short_elsewhere = inherited->is_short_elsewhere;
  }
  if (call->outcome.status) kiln__note_failure(&call->recorder, &worker_of(server)->recorder);
}

/* Gives a call the outcome and the dependencies of a worker and of its ancestors. Returns the
 * reason why the call's result is uncacheable, or "". */
// NOLINTNEXTLINE(misc-no-recursion)
static const char *inherit(worker_call *call, worker_call *server, kiln__buffer *manifest) {
  kiln__worker *worker = worker_of(server);
  const char *uncacheable_reason = server ? inherit(call, server->server, manifest) : "";
  if (kiln__worker_has_changed_folder(worker)) {
    kiln__mark_uncacheable(&worker->recorder, "a job", "changed the folder that all jobs share");
    if (!server) distrust_worker();
  }
  inherit_outcome(call, server);
  if (uncacheable_reason[0]) return uncacheable_reason;
  if (kiln__worker_update_manifest(worker))
    kiln__append(manifest, worker->manifest.at, worker->manifest.size);
  return worker->recorder.uncacheable_reason;
}

/* Ends a call whose step has run. The manifest has the dependencies of the workers and the step. */
static void complete_call(worker_call *call) {
  kiln__buffer manifest = {0};
  kiln__check_scratch(&(kiln__stop){.recorder = &call->recorder, .outcome = &call->outcome});
  if (call->outcome.status) kiln__note_failure(&call->recorder, &call->recorder);
  const char *uncacheable_reason = inherit(call, call->server, &manifest);
  if (!uncacheable_reason[0] && !kiln__recorder_finish(&call->recorder, &manifest))
    uncacheable_reason = call->recorder.uncacheable_reason;
  end_call(call, &(kiln__call_reply){.outcome = call->outcome,
                                     .fault = "",
                                     .uncacheable_reason = uncacheable_reason,
                                     .manifest = kiln__view(&manifest),
                                     .log = kiln__text("")});
  kiln__buffer_free(&manifest);
}

/* ---- Child workers ---- */

static worker_call *first_served_by(const worker_call *server) {
  FOR_EACH_CALL() {
    if (call->server == server) return call;
  }
  return NULL;
}

static void return_to_root(worker_call *call) {
  call->server = NULL;
  call->preloads = call->request.preloads;
}

/* Ends a child worker's descendants. The steps that they were running count as killed. A call that
 * was waiting starts again if it `can_skip` the child. Otherwise it gives up its preloads, since a
 * new child might end in the same way. */
// NOLINTNEXTLINE(misc-no-recursion)
static void release_calls(worker_call *server, bool can_skip) {
  server->child->is_retired = !can_skip;
  for (worker_call *call = first_served_by(server); call; call = first_served_by(server)) {
    kill_step(call);
    if (call->child) {
      release_calls(call, can_skip);
      free_call(call);
    } else if (call->stage == QUEUED && can_skip) {
      return_to_root(call);
    } else if (call->stage == QUEUED) {
      call->server = server->server;
      call->preloads = (kiln__reader){0};
    } else {
      fail_call(call, KILLED, "", &(kiln__buffer){0});
    }
  }
}

/* Kills a child worker that has started. Its call ends once the process has. */
static void kill_child(worker_call *server) {
  server->cancelled = true;
  release_calls(server, server->child->is_tombstone);
  kill_step(server);
}

static worker_call *find_child(const worker_call *server, kiln__digest preload) {
  FOR_EACH_CALL() {
    const child_worker *child = call->child;
    bool is_open = child && !child->is_retired && call->server == server;
    if (is_open && kiln__same(child->preload, preload)) return call;
  }
  return NULL;
}

/* Queues the start of a child of the worker that a call has come to. Returns NULL on failure. */
static worker_call *add_child(const worker_call *call, const char *text) {
  worker_call *added = new_call();
  child_worker *child = kiln__allocate(sizeof *child);
  added->child = child;
  added->server = call->server;
  child->born = kiln__now();
  child->preload = kiln__hash(kiln__text(text));
  if (kiln__worker_prepare_child(&child->worker, &supervisor.store, kiln__view(&call->message),
                                 text, &child->fields))
    return added;
  free_call(added);
  return NULL;
}

/* A child worker that started after the call arrived cannot be stale. */
static bool is_current(worker_call *server, const worker_call *call) {
  return server->number > call->number || kiln__worker_update_manifest(worker_of(server));
}

/* Takes a call to the child worker for its next preload, or else skips that preload. */
static void descend(worker_call *call) {
  const char *text = kiln__take_text(&call->preloads);
  worker_call *next = find_child(call->server, kiln__hash(kiln__text(text)));
  if (next && next->child->is_tombstone && !is_current(next, call)) {
    next->child->is_retired = true;
    next = NULL;
  }
  if (!next) next = add_child(call, text);
  if (!next) return;
  next->child->last_use = kiln__now();
  if (!next->child->is_tombstone) call->server = next;
}

/* The stale child first finishes its running steps. */
static void leave_stale_child(worker_call *call) {
  call->server->child->is_retired = true;
  return_to_root(call);
}

static double worth_of(const child_worker *child) {
  return child->last_use + COST_WEIGHT * child->cost;
}

/* A preload may write under a HOME that an earlier one has remembered. That would make every step
 * uncacheable, so the two are left to load in one child. */
static void on_child_ready(worker_call *server) {
  server->child->cost = kiln__now() - server->child->born;
  kiln__process_tree_note_ready(&supervisor.worker.tree, server->pid);
  for (worker_call *above = server->server; above; above = above->server) {
    if (!kiln__worker_has_changed_folder(worker_of(above))) continue;
    above->child->is_tombstone = true;
    kill_child(above);
    return;
  }
}

/* Whether any call could still come to a child worker. */
static bool is_reachable(const worker_call *server) {
  while (server && !server->child->is_retired) server = server->server;
  return !server;
}

/* Returns a child worker that nothing uses and that should end, or NULL. One that is still loading
 * has lost its callers, and may be hung. */
static worker_call *unwanted_child(void) {
  worker_call *least = NULL;
  size_t count = 0;
  FOR_EACH_CALL() {
    const child_worker *child = call->child;
    bool is_alive = call->stage == RUNNING && !call->cancelled;
    if (!child || !(is_alive || call->stage == BURIED)) continue;
    count++;
    if (first_served_by(call)) continue;
    if (!is_reachable(call) || (is_alive && child->worker.state != KILN__READY)) return call;
    if (!least || worth_of(child) < worth_of(least->child)) least = call;
  }
  return count > CHILDREN_MAX ? least : NULL;
}

static worker_call *first_child_of_root(void) {
  FOR_EACH_CALL() {
    if (call->child && !call->server) return call;
  }
  return NULL;
}

/* ---- The root worker's life ---- */

/* Stops the worker, and fails the calls that relied on it with its `fault`. If `fault` is "", they
 * are told that their steps were killed, and the runner retries them. */
static void drop_worker(const char *fault) {
  kiln__buffer log = {0};
  kiln__worker_read_log(&supervisor.worker, &log);
  for (worker_call *child = first_child_of_root(); child; child = first_child_of_root()) {
    release_calls(child, false);
    kill_step(child);
    free_call(child);
  }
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
  return call->request.traced == supervisor.worker.traced &&
         kiln__worker_update_manifest(&supervisor.worker);
}

static bool has_running_step(void) {
  FOR_EACH_CALL() {
    if (call->stage == RUNNING && !call->child) return true;
  }
  return false;
}

/* ---- Talking to the workers ---- */

/* Sends a message to a call's worker, and moves the call on. A root that does not take the message
 * is treated as one that has closed its socket. */
static void ask(worker_call *call, const char *verb, kiln__reader fields, call_stage stage) {
  call->stage = stage;
  if (kiln__worker_send(worker_of(call->server), verb, fields)) return;
  if (call->server)
    kill_child(call->server);
  else
    shutdown(supervisor.worker.requests, SHUT_RDWR);
}

static void ask_to_reap(worker_call *call) {
  kiln__buffer fields = {0};
  kiln__path pid;
  kiln__put_text(&fields, kiln__format(pid, "%d", call->pid));
  ask(call, "wait", kiln__read(kiln__view(&fields)), REAPING);
  kiln__buffer_free(&fields);
}

/* Returns the first queued call that is not waiting for a child worker to load, or NULL. */
static worker_call *next_queued(void) {
  FOR_EACH_CALL() {
    bool waits = call->server && worker_of(call->server)->state != KILN__READY;
    if (call->stage == QUEUED && !waits) return call;
  }
  return NULL;
}

/* Moves a queued call forward, and returns false if it cannot move yet. */
static bool advance_queued(worker_call *call) {
  if (supervisor.worker.state == KILN__NO_WORKER) {
    start_worker(call);
  } else if (call->child) {
    ask(call, "preload", kiln__read(kiln__view(&call->child->fields)), FORKING);
  } else if (call->server && !is_current(call->server, call)) {
    leave_stale_child(call);
  } else if (!call->server && !can_worker_serve(call)) {
    if (has_running_step()) return false; /* The stale worker first finishes its running steps. */
    distrust_worker();
    drop_worker("");
  } else if (kiln__more(&call->preloads)) {
    descend(call);
  } else if (kiln__more(&call->request.arguments)) {
    ask(call, "run", call->request.arguments, FORKING);
  } else {
    complete_call(call);
  }
  return true;
}

/* Moves one call forward, and returns false if none can move. The workers are asked only one thing
 * at a time between them, so that their answers need no ids. */
static bool advance(void) {
  if (supervisor.worker.state == KILN__STARTING || asked_call()) return false;
  worker_call *ended = first_at(ENDED);
  if (ended) {
    ask_to_reap(ended);
    return true;
  }
  worker_call *queued = next_queued();
  if (queued) return advance_queued(queued);
  worker_call *unwanted = unwanted_child();
  if (unwanted && unwanted->stage == BURIED)
    free_call(unwanted);
  else if (unwanted)
    kill_child(unwanted);
  return unwanted != NULL;
}

/* The number is a wait status if the worker was sent "wait", and otherwise a pid. */
static void on_answer(const worker_call *server, long number) {
  worker_call *call = asked_call();
  if (!call || call->server != server) return;
  if (call->stage == REAPING) {
    call->outcome.status = (int)number;
    if (!call->child) {
      complete_call(call);
    } else if (call->child->is_tombstone) {
      call->stage = BURIED;
      call->pid = 0;
    } else {
      free_call(call);
    }
    return;
  }
  call->pid = (pid_t)number;
  call->pidfd = number > 1 ? (int)syscall(SYS_pidfd_open, call->pid, 0) : -1;
  call->stage = RUNNING;
  if (call->pidfd < 0)
    drop_worker("did not answer 'run' with the id of a process");
  else if (call->cancelled)
    kill_step(call);
}

/* A root that closes its socket is about to exit. It is left to do so, to get its status. */
static void read_from_root(void) {
  kiln__worker *worker = &supervisor.worker;
  kiln__worker_receive(worker);
  for (;;) {
    long number;
    kiln__line line = kiln__worker_take_line(worker, &number);
    if (line == KILN__NO_LINE) return;
    if (line == KILN__READY_LINE) kiln__process_tree_note_ready(&worker->tree, KILN__TREE_ROOT);
    if (line == KILN__NUMBER_LINE) on_answer(NULL, number);
    if (line == KILN__WRONG_LINE)
      drop_worker(worker->state == KILN__READY ? "gave an answer that is not a number"
                                               : "wrote another line in place of 'ready'");
  }
}

/* Only one line is taken, since a child owes no more than one, and an answer may free any call. */
static void read_from_child(worker_call *server) {
  long number;
  kiln__worker *worker = worker_of(server);
  kiln__worker_receive(worker);
  kiln__line line = kiln__worker_take_line(worker, &number);
  if (line == KILN__WRONG_LINE || worker->answers < 0)
    kill_child(server);
  else if (line == KILN__READY_LINE)
    on_child_ready(server);
  else if (line == KILN__NUMBER_LINE)
    on_answer(server, number);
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
  if (owner && owner->child)
    kiln__follow_one(&worker->process, pid, &worker_of(owner)->recorder, &owner->outcome);
  else if (owner)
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

/* The worker is dropped too if this call is waiting for its answer, or if it is still starting and
 * has no other caller. Such a worker may be hung. */
static void cancel_call(worker_call *call) {
  const worker_call *asked = asked_call();
  bool owes_answer = asked && (asked == call || (asked->child && call->stage == QUEUED));
  bool starts_in_vain = supervisor.worker.state == KILN__STARTING && supervisor.call_count == 1;
  call->cancelled = true;
  kill_step(call);
  if (call->stage == QUEUED) cancel_queued_call(call);
  if (owes_answer || starts_in_vain) drop_worker("");
}

static bool is_readable(int fd) {
  return fd >= 0 && poll(&(struct pollfd){fd, POLLIN, 0}, 1, 0) > 0;
}

/* Returns the descriptor on which a caller cancels or a child worker answers, or -1. */
static int source_of(const worker_call *call) {
  if (call->cancelled) return -1;
  if (!call->child) return call->fds.socket;
  const worker_call *asked = asked_call();
  bool is_loading = call->stage == RUNNING && call->child->worker.state == KILN__STARTING;
  return is_loading || (asked && asked->server == call) ? call->child->worker.answers : -1;
}

/* Notes that a call's fork has ended. A child worker that failed to load leaves a tombstone. */
static void on_fork_exit(worker_call *call) {
  child_worker *child = call->child;
  if (child && !call->cancelled) {
    child->is_tombstone = child->worker.state != KILN__READY;
    release_calls(call, child->is_tombstone);
  }
  kill_step(call); /* This ends whatever the fork left running. */
  call->stage = ENDED;
}

/* Handles one event of a call, which may free any call. Returns false if there is none. */
static bool check_calls(void) {
  FOR_EACH_CALL() {
    if (call->stage == RUNNING && is_readable(call->pidfd))
      on_fork_exit(call);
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
  bool has_worker = supervisor.worker.state != KILN__NO_WORKER;
  size_t count = FIXED_SOURCES;
  sources[CHANNEL] = (struct pollfd){STDIN_FILENO, POLLIN, 0};
  sources[SIGNALS] = (struct pollfd){supervisor.signals, POLLIN, 0};
  sources[WORKER] = (struct pollfd){has_worker ? supervisor.worker.answers : -1, POLLIN, 0};
  FOR_EACH_CALL() {
    sources[count++] = (struct pollfd){source_of(call), POLLIN, 0};
    if (call->stage == RUNNING) sources[count++] = (struct pollfd){call->pidfd, POLLIN, 0};
  }
  return count;
}

/* Waits for events and handles them. Returns false if no caller is left. */
static bool serve_once(void) {
  kiln__worker *worker = &supervisor.worker;
  struct pollfd *sources =
      kiln__allocate((FIXED_SOURCES + 2 * supervisor.call_count) * sizeof *sources);
  bool is_exiting = worker->state == KILN__READY && worker->answers < 0;
  int ready = poll(sources, list_sources(sources), is_exiting ? EXIT_MILLISECONDS : -1);
  bool has_call = sources[CHANNEL].revents;
  bool has_signal = sources[SIGNALS].revents;
  bool has_answer = sources[WORKER].revents;
  free(sources);
  if (ready == 0) drop_worker("closed its channel");
  if (has_answer) read_from_root();
  if (has_signal) follow_processes();
  /* Most wake-ups are only for a traced system call. They move no call, and must be quick. */
  bool only_traced = has_signal && ready == 1;
  if (only_traced && worker->state != KILN__NO_WORKER) return true;
  while (check_calls()) continue;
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
  if (supervisor.worker.state != KILN__NO_WORKER) drop_worker("");
  kiln__store_close(&supervisor.store);
  return EXIT_SUCCESS;
}
