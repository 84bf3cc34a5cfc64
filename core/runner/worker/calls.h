/* The calls that a supervisor (supervisor.h) has in progress. A call arrives from a job process,
 * moves through the stages below, and ends with a reply that has the step's dependencies. */
#pragma once

#include "runner/worker/channel.h"
#include "runner/worker/worker.h"

#include <signal.h>
#include <sys/queue.h>
#include <sys/wait.h>

#define KILN__KILLED_OUTCOME ((kiln__outcome){.status = W_EXITCODE(0, SIGKILL)})

typedef enum {
  KILN__QUEUED,  /* The call waits for the worker to be free. */
  KILN__FORKING, /* The worker has been asked to fork, and has not yet answered with a pid. */
  KILN__RUNNING,
  KILN__ENDED,   /* The fork has exited. */
  KILN__REAPING, /* The worker has been sent "wait", and has not yet answered with a status. */
  KILN__BURIED,  /* The call is the tombstone of a child worker, and has no process. */
} kiln__call_stage;

/* What a call has if its fork is a child worker. */
typedef struct {
  kiln__worker worker;
  kiln__digest preload;
  kiln__buffer fields; /* those of its "preload" message */
  double born;
  double last_use;   /* when a call last used it */
  double cost;       /* the seconds that it took to load */
  bool is_retired;   /* It takes no further call. */
  bool is_tombstone; /* It was of no use, so calls skip its preload until it is stale. */
} kiln__child;

/* One call from a job process, from its arrival to its reply. A child worker is also a fork that
 * is traced, killed and reaped, so it is kept as a call that has no caller. */
typedef struct kiln__call {
  TAILQ_ENTRY(kiln__call) link;
  kiln__call_fds fds;
  kiln__buffer message;
  kiln__call_request request; /* It points into `message`. */
  uint64_t number;            /* Calls are numbered in order of arrival. */
  kiln__reader preloads;      /* those that the call has yet to go through */
  struct kiln__call *server;  /* the child worker that serves the call, or NULL for the root */
  kiln__child *child;         /* NULL if the call is a job's */
  bool trusts_worker;         /* The root started after the call arrived, so it cannot be stale. */
  bool cancelled;
  kiln__call_stage stage;
  pid_t pid; /* the worker's fork that runs the step, or 0 */
  int pidfd; /* the fork's, or -1 where a sandbox refuses pidfds */
  /* These are for a fork that can do several steps (spares.h). */
  int requests;  /* the pipe on which it waits for the next, or -1 */
  bool is_done;  /* It has done this call's step, and has not been answered. */
  bool is_spare; /* The call has no caller, and only holds the fork until that is needed. */
  kiln__recorder recorder;
  kiln__outcome outcome;
} kiln__call;

/* A supervisor is a process, so there is only one of these. */
typedef struct {
  kiln__store store;
  kiln__worker worker; /* the root */
  TAILQ_HEAD(, kiln__call) calls;
  size_t call_count;
  uint64_t calls_made;
} kiln__supervisor_state;

extern kiln__supervisor_state kiln__supervisor;

/* Loops over the calls in order of arrival, as the variable `call`. The body may free it. */
#define KILN__FOR_EACH_CALL()                                                                      \
  for (kiln__call *call = TAILQ_FIRST(&kiln__supervisor.calls), *next;                             \
       call && (next = TAILQ_NEXT(call, link), true); call = next)

kiln__call *kiln__first_call_at(kiln__call_stage stage);
/* Returns the call whose worker owes an answer, or NULL. */
kiln__call *kiln__asked_call(void);
/* Returns the worker that a call's `server` stands for. */
kiln__worker *kiln__worker_of(kiln__call *server);
/* Adds a queued call with no caller to the list. */
kiln__call *kiln__new_call(void);
/* Queues the next call. Returns false if no caller is left. Nothing would show that an untraced
 * child worker is stale, so an untraced call has no preloads. */
bool kiln__queue_next_call(void);
void kiln__free_call(kiln__call *call);
/* Ends a call whose step has no result. `fault` says what the worker did wrong, or is "". */
void kiln__fail_call(kiln__call *call, kiln__outcome outcome, const char *fault,
                     const kiln__buffer *log);
/* Kills a call's step, if it has started, and all that the step started. An untraced worker has no
 * process tree, so the step's descendants are found through /proc and its process group. */
void kiln__kill_step(const kiln__call *call);
/* Makes every call check that the root worker is not stale, even if it started after the call. */
void kiln__distrust_root(void);
/* Ends a call whose step has run. The manifest has the dependencies of the workers and the step. */
void kiln__complete_call(kiln__call *call);
