/* An engine: a Lua state that threads take turns at, and a queue of orders for it.
 *
 * `turn` guards the state, and is held for as long as Lua runs. `guard` covers all else and is only
 * ever held briefly; whoever needs both takes `turn` first. The next in line for the turn holds
 * `turnstile`, or else a thread that always has more to do would take it back before that woke. */
#pragma once

#include "base/map.h"
#include "base/wire.h"
#include "embed/linking.h"
#include "kiln.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>

enum { KILN__SOURCES_MAX = 16 };

#define KILN__IN_CALLBACK "a callback cannot wait for an engine: it may only enqueue"

/* A message that waits for its turn. */
typedef struct kiln__order {
  STAILQ_ENTRY(kiln__order) link;
  kiln__buffer message;
  char **environment; /* if that has changed since the order before */
  kiln_job *job;
  bool is_release;
} kiln__order;

struct kiln_job {
  kiln_engine *engine;
  double id; /* unlike its address, never that of another */
  void *tag;
  kiln_status status;
  kiln__buffer failure;
  bool is_announced, is_released;
  kiln__order start, release;
  kiln__map kept;  /* the values that have been given back, by verb and output */
  kiln__map paths; /* those that have been given back, as keys */
  LIST_ENTRY(kiln_job) link;
  TAILQ_ENTRY(kiln_job) announcement;
};

/* What Lua's loop is waiting for. */
typedef struct {
  double deadline;
  size_t count;
  int descriptors[KILN__SOURCES_MAX];
} kiln__interest;

struct kiln_engine {
  kiln__linkage linkage;
  pthread_mutex_t turnstile, turn, guard;
  _Atomic pthread_t owner; /* of the turn */
  void *state;
  char **environment;
  kiln__buffer reply; /* to Lua's last upcall */

  pthread_cond_t finished;
  STAILQ_HEAD(, kiln__order) orders;
  size_t order_count; /* of those that no turn has yet taken on */
  char **newest_environment;
  LIST_HEAD(, kiln_job) jobs;
  TAILQ_HEAD(, kiln_job) announced;
  kiln__interest interest;
  int alarm, herald; /* eventfds: to wake its thread, and for the host */
  bool is_alarmed, is_heralded, wants_herald, has_thread, is_closing;
  pthread_t thread;
  LIST_ENTRY(kiln_engine) link;
};

/* engine.c: these need the guard. */
void kiln__rouse(kiln_engine *engine);
void kiln__update_herald(kiln_engine *engine);
bool kiln__have_thread(kiln_engine *engine);

/* A fork runs the newest handler first, and must get the turns before any lock that a turn needs.
 * So this is called again once a kernel has brought in such a lock. It needs no guard. */
void kiln__expect_forks(void);

/* turns.c */
bool kiln__has_turn(const kiln_engine *engine);
void kiln__lock_turn(kiln_engine *engine);
/* Carries out the orders and whatever else is due. Unless it `waits`, only if the turn is free. */
void kiln__work(kiln_engine *engine, bool waits);
/* Adds an order. False if there is no memory or thread for it. */
bool kiln__enqueue(kiln_engine *engine, kiln__order *order);
/* The same, and carries it out on this thread. */
bool kiln__perform(kiln_engine *engine, kiln__order *order);
/* Says something to Lua after the orders so far, and frees it. The value is the caller's to free.
 */
kiln_value *kiln__ask(kiln_engine *engine, kiln__buffer *message, kiln_error **error);
void kiln__close_state(kiln_engine *engine);

/* jobs.c */
/* Frees `rest`, which ends the job's message. A direct job starts on this thread. */
kiln_job *kiln__start_job(kiln_engine *engine, const char *verb, kiln__buffer *rest, void *tag,
                          bool is_direct);
/* `failure` is NULL, or the texts of an error. */
void kiln__finish_job(kiln_job *job, const kiln__bytes *failure);
void kiln__free_job(kiln_job *job);

/* callbacks.c */
kiln__upcall kiln__answer_lua;
/* False for a thread that has its turn, or is in any engine's callback: that might wait for one
 * that waits for it. `engine` may be NULL. */
bool kiln__may_wait(const kiln_engine *engine);
