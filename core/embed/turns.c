/* Taking turns at an engine's Lua, and the orders that wait for one. */
#include "base/clock.h"
#include "base/environment.h"
#include "embed/engine.h"
#include "embed/errors.h"
#include "embed/values.h"

#include <fenv.h>
#include <stdlib.h>

/* What a thread had before its turn. Lua needs the default floating-point mode. */
typedef struct {
  fenv_t floating_point;
  int cancellation;
} visit;

bool kiln__has_turn(const kiln_engine *engine) {
  return pthread_equal(atomic_load_explicit(&engine->owner, memory_order_relaxed), pthread_self());
}

void kiln__lock_turn(kiln_engine *engine) {
  pthread_mutex_lock(&engine->turnstile);
  pthread_mutex_lock(&engine->turn);
  pthread_mutex_unlock(&engine->turnstile);
}

static bool enter(kiln_engine *engine, visit *saved, bool waits) {
  if (waits)
    kiln__lock_turn(engine);
  else if (pthread_mutex_trylock(&engine->turn) != 0)
    return false;
  atomic_store_explicit(&engine->owner, pthread_self(), memory_order_relaxed);
  pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &saved->cancellation);
  fegetenv(&saved->floating_point);
  fesetenv(FE_DFL_ENV);
  return true;
}

static void leave(kiln_engine *engine, const visit *saved) {
  fesetenv(&saved->floating_point);
  atomic_store_explicit(&engine->owner, 0, memory_order_relaxed);
  pthread_mutex_unlock(&engine->turn);
  pthread_setcancelstate(saved->cancellation, NULL);
}

/* Gives what follows the answer's verdict: a value, or the texts of a failure. */
static bool tell(kiln_engine *engine, kiln__bytes message, kiln__reader *answer) {
  kiln__bytes text;
  if (!engine->linkage.interpreter->call(engine->state, engine->environment, message, &text)) {
    kiln__buffer_free(&engine->reply);
    kiln__put_failure(&engine->reply, "system", text.at);
    *answer = kiln__read(kiln__view(&engine->reply));
    return false;
  }
  *answer = kiln__read(text);
  return kiln__take_count(answer);
}

static void adopt_environment(kiln_engine *engine, kiln__order *order) {
  if (!order->environment) return;
  free(engine->environment);
  engine->environment = order->environment;
  order->environment = NULL;
  kiln__buffer news = {0};
  kiln__put_text(&news, "environment");
  tell(engine, kiln__view(&news), &(kiln__reader){0});
  kiln__buffer_free(&news);
}

static kiln__order *next_order(kiln_engine *engine) {
  pthread_mutex_lock(&engine->guard);
  kiln__order *order = STAILQ_FIRST(&engine->orders);
  if (order) STAILQ_REMOVE_HEAD(&engine->orders, link);
  pthread_mutex_unlock(&engine->guard);
  return order;
}

static void carry_out(kiln_engine *engine, kiln__order *order) {
  kiln__reader answer;
  adopt_environment(engine, order);
  bool ok = tell(engine, kiln__view(&order->message), &answer);
  kiln__bytes failure = kiln__rest(answer);
  kiln__buffer_free(&order->message);
  if (order->is_release)
    kiln__free_job(order->job);
  else if (!ok)
    kiln__finish_job(order->job, &failure);
}

/* Only those that are there now, lest other threads keep this one at it for ever. */
static void carry_out_all(kiln_engine *engine) {
  pthread_mutex_lock(&engine->guard);
  size_t count = engine->order_count;
  engine->order_count = 0;
  pthread_mutex_unlock(&engine->guard);
  while (count--) carry_out(engine, next_order(engine));
}

/* Turns Lua's loop once, and tells the engine's thread what to wait for next. */
static void step(kiln_engine *engine) {
  static const double RETRY_SECONDS = 0.1;
  kiln__reader answer;
  kiln__interest interest = {.deadline = kiln__now() + RETRY_SECONDS};
  if (tell(engine, kiln__text(""), &answer)) {
    interest.deadline = kiln__now() + kiln__take_number(&answer);
    while (kiln__more(&answer) && interest.count < KILN__SOURCES_MAX)
      interest.descriptors[interest.count++] = (int)kiln__take_count(&answer);
  }
  pthread_mutex_lock(&engine->guard);
  bool is_news = interest.count || interest.deadline < engine->interest.deadline;
  engine->interest = interest;
  bool is_own = engine->has_thread && pthread_equal(engine->thread, pthread_self());
  if (is_news && !is_own) kiln__rouse(engine);
  pthread_mutex_unlock(&engine->guard);
}

void kiln__work(kiln_engine *engine, bool waits) {
  visit saved;
  if (!enter(engine, &saved, waits)) return;
  carry_out_all(engine);
  step(engine);
  leave(engine, &saved);
}

/* Needs the guard. Releasing a job depends on no environment, and must not fail. */
static bool add_order(kiln_engine *engine, kiln__order *order) {
  bool has_thread = kiln__have_thread(engine);
  if (!order->is_release && !has_thread) return false;
  if (!order->is_release && !kiln__is_environment(engine->newest_environment)) {
    if (!(order->environment = kiln__copy_environment())) return false;
    engine->newest_environment = order->environment;
  }
  STAILQ_INSERT_TAIL(&engine->orders, order, link);
  engine->order_count++;
  return true;
}

static bool place(kiln_engine *engine, kiln__order *order, bool rouses) {
  pthread_mutex_lock(&engine->guard);
  bool ok = add_order(engine, order);
  if (ok && rouses) kiln__rouse(engine);
  pthread_mutex_unlock(&engine->guard);
  return ok;
}

bool kiln__enqueue(kiln_engine *engine, kiln__order *order) {
  return place(engine, order, true);
}

bool kiln__perform(kiln_engine *engine, kiln__order *order) {
  visit saved;
  enter(engine, &saved, true);
  bool ok = place(engine, order, false);
  carry_out_all(engine);
  step(engine);
  leave(engine, &saved);
  return ok;
}

static kiln_value *ask_in_turn(kiln_engine *engine, kiln__bytes message, kiln_error **error) {
  kiln__reader answer;
  kiln_value *value = NULL;
  carry_out_all(engine);
  if (!tell(engine, message, &answer))
    kiln__fail_with(error, kiln__rest(answer));
  else if (!(value = kiln__read_value(kiln__rest(answer))))
    kiln__fail_for_memory(error);
  step(engine);
  return value;
}

kiln_value *kiln__ask(kiln_engine *engine, kiln__buffer *message, kiln_error **error) {
  visit saved;
  kiln_value *value = NULL;
  if (message->failed) {
    kiln__fail_for_memory(error);
  } else if (!kiln__may_wait(engine)) {
    kiln__fail(error, "usage", KILN__IN_CALLBACK);
  } else {
    enter(engine, &saved, true);
    value = ask_in_turn(engine, kiln__view(message), error);
    leave(engine, &saved);
  }
  kiln__buffer_free(message);
  return value;
}

void kiln__close_state(kiln_engine *engine) {
  visit saved;
  enter(engine, &saved, true);
  if (engine->state) engine->linkage.interpreter->close(engine->state);
  engine->state = NULL;
  leave(engine, &saved);
}
