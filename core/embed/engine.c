/* Opening and closing an engine, its thread, and what becomes of those in a fork. */
#include "embed/engine.h"

#include "base/clock.h"
#include "base/environment.h"
#include "embed/errors.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { SLEEP_MAX_SECONDS = 3600 };

static pthread_mutex_t registry = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, kiln_engine) engines;
static _Atomic pthread_t forker;
static int fork_depth; /* how many of its handlers have yet to be undone */

static int new_eventfd(void) {
  return kiln__lift(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
}

/* The C library's read and write would act on a cancellation, with the guard held. */
static void set_eventfd(int fd, bool *is_set, bool wanted) {
  eventfd_t count = 1;
  if (*is_set == wanted) return;
  *is_set = wanted;
  syscall(wanted ? SYS_write : SYS_read, fd, &count, sizeof count);
}

void kiln__rouse(kiln_engine *engine) {
  set_eventfd(engine->alarm, &engine->is_alarmed, true);
}

void kiln__update_herald(kiln_engine *engine) {
  bool wanted = engine->wants_herald && !TAILQ_EMPTY(&engine->announced);
  set_eventfd(engine->herald, &engine->is_heralded, wanted);
}

/* Returns at once, or else when there is work. False when the engine closes. */
static bool sleep_until_needed(kiln_engine *engine) {
  for (bool is_needed = false;;) {
    struct pollfd sources[KILN__SOURCES_MAX + 1] = {{.fd = engine->alarm, .events = POLLIN}};
    pthread_mutex_lock(&engine->guard);
    set_eventfd(engine->alarm, &engine->is_alarmed, false);
    kiln__interest interest = engine->interest;
    bool is_closing = engine->is_closing;
    double left = interest.deadline - kiln__now();
    is_needed |= left <= 0 || !STAILQ_EMPTY(&engine->orders);
    pthread_mutex_unlock(&engine->guard);
    if (is_closing || is_needed) return !is_closing;
    for (size_t i = 0; i < interest.count; i++)
      sources[i + 1] = (struct pollfd){.fd = interest.descriptors[i], .events = POLLIN};
    int milliseconds = (int)((left < SLEEP_MAX_SECONDS ? left : SLEEP_MAX_SECONDS) * 1e3) + 1;
    is_needed = poll(sources, interest.count + 1, milliseconds) > (sources[0].revents != 0);
  }
}

static void *serve(void *engine) {
  pthread_setname_np(pthread_self(), "kiln");
  while (sleep_until_needed(engine)) kiln__work(engine, true);
  return NULL;
}

bool kiln__have_thread(kiln_engine *engine) {
  pthread_attr_t attributes;
  sigset_t all;
  if (engine->has_thread || engine->is_closing) return engine->has_thread;
  sigfillset(&all);
  pthread_attr_init(&attributes);
  pthread_attr_setsigmask_np(&attributes, &all);
  engine->has_thread = pthread_create(&engine->thread, &attributes, serve, engine) == 0;
  pthread_attr_destroy(&attributes);
  return engine->has_thread;
}

static void init_condition(pthread_cond_t *condition) {
  pthread_condattr_t attributes;
  pthread_condattr_init(&attributes);
  pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
  pthread_cond_init(condition, &attributes);
  pthread_condattr_destroy(&attributes);
}

/* A callback that forks has its engine's turn already. */
static void before_fork(void) {
  kiln_engine *each;
  if (!pthread_equal(forker, pthread_self())) pthread_mutex_lock(&registry);
  if (fork_depth++) return;
  forker = pthread_self();
  LIST_FOREACH(each, &engines, link) {
    if (!kiln__has_turn(each)) kiln__lock_turn(each);
  }
  LIST_FOREACH(each, &engines, link) pthread_mutex_lock(&each->guard);
}

static void after_fork(void) {
  kiln_engine *each;
  if (--fork_depth) return;
  forker = 0;
  LIST_FOREACH(each, &engines, link) {
    pthread_mutex_unlock(&each->guard);
    if (!kiln__has_turn(each)) pthread_mutex_unlock(&each->turn);
  }
  pthread_mutex_unlock(&registry);
}

/* The number stays, since the host may be polling it. */
static void unshare_eventfd(int fd, bool *is_set) {
  int fresh = new_eventfd();
  if (fresh >= 0) dup3(fresh, fd, O_CLOEXEC);
  if (fresh >= 0) close(fresh);
  *is_set = false;
}

/* The child gets a thread when it first uses the engine. That finds the runner to be the parent's,
 * and gives the open jobs to a new one. */
static void in_child(void) {
  kiln_engine *each;
  LIST_FOREACH(each, &engines, link) {
    each->has_thread = false;
    each->interest = (kiln__interest){0};
    pthread_mutex_init(&each->turnstile, NULL);
    init_condition(&each->finished);
    unshare_eventfd(each->alarm, &each->is_alarmed);
    unshare_eventfd(each->herald, &each->is_heralded);
    kiln__update_herald(each);
  }
  after_fork();
}

__attribute__((constructor)) void kiln__expect_forks(void) {
  pthread_atfork(before_fork, after_fork, in_child);
}

static kiln_engine *new_engine(void) {
  kiln_engine *engine = calloc(1, sizeof *engine);
  if (!engine) return NULL;
  pthread_mutex_init(&engine->turnstile, NULL);
  pthread_mutex_init(&engine->turn, NULL);
  pthread_mutex_init(&engine->guard, NULL);
  init_condition(&engine->finished);
  STAILQ_INIT(&engine->orders);
  TAILQ_INIT(&engine->announced);
  engine->alarm = new_eventfd();
  engine->herald = new_eventfd();
  pthread_mutex_lock(&registry);
  LIST_INSERT_HEAD(&engines, engine, link);
  pthread_mutex_unlock(&registry);
  return engine;
}

static bool start(kiln_engine *engine, const char *const *settings, kiln_error **error) {
  kiln__path reason;
  kiln__buffer message = {0};
  if (engine->alarm < 0 || engine->herald < 0) return kiln__fail(error, "system", strerror(errno));
  if (!kiln__link(&engine->linkage, reason)) return kiln__fail(error, "load", reason);
  engine->state =
      engine->linkage.interpreter->open(engine->linkage.prefix, kiln__answer_lua, engine);
  engine->environment = engine->newest_environment = kiln__copy_environment();
  if (!engine->state || !engine->environment) return kiln__fail_for_memory(error);
  kiln__put_text(&message, "open");
  for (; settings && *settings; settings++) kiln__put_text(&message, *settings);
  kiln_value *opened = kiln__ask(engine, &message, error);
  bool ok = opened;
  free(opened);
  return ok;
}

static void destroy(kiln_engine *engine) {
  pthread_mutex_lock(&engine->guard);
  engine->is_closing = true;
  kiln__rouse(engine);
  pthread_mutex_unlock(&engine->guard);
  if (engine->has_thread) pthread_join(engine->thread, NULL);
  kiln__close_state(engine);
  pthread_mutex_lock(&registry);
  LIST_REMOVE(engine, link);
  pthread_mutex_unlock(&registry);
  while (!LIST_EMPTY(&engine->jobs)) kiln__free_job(LIST_FIRST(&engine->jobs));
  if (engine->alarm >= 0) close(engine->alarm);
  if (engine->herald >= 0) close(engine->herald);
  pthread_cond_destroy(&engine->finished);
  pthread_mutex_destroy(&engine->guard);
  pthread_mutex_destroy(&engine->turn);
  pthread_mutex_destroy(&engine->turnstile);
  kiln__buffer_free(&engine->reply);
  kiln__unlink(&engine->linkage);
  free(engine->environment);
  free(engine);
}

kiln_engine *kiln_open(const char *const *settings, kiln_error **error) {
  int cancellation;
  if (!kiln__may_wait(NULL)) {
    kiln__fail(error, "usage", KILN__IN_CALLBACK);
    return NULL;
  }
  pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
  kiln_engine *engine = new_engine();
  bool ok = engine ? start(engine, settings, error) : kiln__fail_for_memory(error);
  if (engine && !ok) destroy(engine);
  pthread_setcancelstate(cancellation, NULL);
  return ok ? engine : NULL;
}

void kiln_close(kiln_engine *engine) {
  int cancellation;
  if (!engine || !kiln__may_wait(engine)) return;
  pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
  destroy(engine);
  pthread_setcancelstate(cancellation, NULL);
}

const char *kiln_version(void) {
  return KILN_VERSION;
}
