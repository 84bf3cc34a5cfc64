/* Jobs: starting, waiting for and releasing them. */
#include "base/clock.h"
#include "embed/engine.h"
#include "embed/errors.h"
#include "embed/values.h"

#include <stdlib.h>

enum { WAIT_MAX_SECONDS = 1 << 30 };

static atomic_uint_fast64_t last_id;

static void free_order(kiln__order *order) {
  kiln__buffer_free(&order->message);
  free(order->environment);
}

void kiln__free_job(kiln_job *job) {
  pthread_mutex_lock(&job->engine->guard);
  LIST_REMOVE(job, link);
  pthread_mutex_unlock(&job->engine->guard);
  kiln_value ***kept = job->kept.count ? (kiln_value ***)kiln__map_sorted(&job->kept) : NULL;
  for (kiln_value ***each = kept; each && *each; each++) free(**each);
  free(kept);
  kiln__map_free(&job->kept);
  kiln__map_free(&job->paths);
  free_order(&job->start);
  free_order(&job->release);
  kiln__buffer_free(&job->failure);
  free(job);
}

static void address(kiln__order *order, kiln_job *job, const char *verb) {
  order->job = job;
  kiln__put_text(&order->message, verb);
  kiln__put_number(&order->message, job->id);
}

/* Its release is written now, so that releasing it cannot fail. */
static kiln_job *new_job(kiln_engine *engine, const char *verb, kiln__bytes rest, void *tag) {
  kiln_job *job = calloc(1, sizeof *job);
  if (!job) return NULL;
  *job = (kiln_job){.engine = engine, .id = (double)++last_id, .tag = tag, .status = KILN_PENDING};
  job->release.is_release = true;
  address(&job->release, job, "release");
  address(&job->start, job, verb);
  kiln__put_address(&job->start.message, job);
  kiln__append(&job->start.message, rest.at, rest.size);
  pthread_mutex_lock(&engine->guard);
  LIST_INSERT_HEAD(&engine->jobs, job, link);
  pthread_mutex_unlock(&engine->guard);
  return job;
}

static void refuse_in_callback(kiln_job *job) {
  kiln__buffer failure = {0};
  kiln__put_failure(&failure, "usage", KILN__IN_CALLBACK);
  kiln__bytes texts = kiln__view(&failure);
  kiln__finish_job(job, &texts);
  kiln__buffer_free(&failure);
}

kiln_job *kiln__start_job(kiln_engine *engine, const char *verb, kiln__buffer *rest, void *tag,
                          bool is_direct) {
  kiln_job *job = engine && !rest->failed ? new_job(engine, verb, kiln__view(rest), tag) : NULL;
  kiln__buffer_free(rest);
  if (!job) return NULL;
  bool ok = !job->start.message.failed && !job->release.message.failed;
  if (ok && is_direct && !kiln__may_wait(engine))
    refuse_in_callback(job);
  else if (ok)
    ok = (is_direct ? kiln__perform : kiln__enqueue)(engine, &job->start);
  if (!ok) kiln__free_job(job);
  return ok ? job : NULL;
}

kiln_job *kiln_run(kiln_engine *engine, const char *script, const kiln_value *arguments,
                   size_t count) {
  kiln__buffer rest = {0};
  kiln__put_name(&rest, script);
  kiln__put_values(&rest, arguments, count);
  return kiln__start_job(engine, "run", &rest, NULL, false);
}

kiln_job *kiln_call(kiln_job *job, const char *member, const kiln_value *arguments, size_t count) {
  kiln__buffer rest = {0};
  if (!job) return NULL;
  kiln__put_number(&rest, job->id);
  kiln__put_text(&rest, member ? member : "");
  kiln__put_values(&rest, arguments, count);
  return kiln__start_job(job->engine, "call", &rest, NULL, true);
}

void kiln__finish_job(kiln_job *job, const kiln__bytes *failure) {
  kiln_engine *engine = job->engine;
  pthread_mutex_lock(&engine->guard);
  if (job->status == KILN_PENDING && !job->is_released) {
    if (failure) kiln__append(&job->failure, failure->at, failure->size);
    job->status = failure ? KILN_FAILED : KILN_OK;
    job->is_announced = true;
    TAILQ_INSERT_TAIL(&engine->announced, job, announcement);
    kiln__update_herald(engine);
    pthread_cond_broadcast(&engine->finished);
  }
  pthread_mutex_unlock(&engine->guard);
}

/* Needs the guard. */
static void withdraw(kiln_job *job) {
  if (job->is_announced) TAILQ_REMOVE(&job->engine->announced, job, announcement);
  job->is_announced = false;
  kiln__update_herald(job->engine);
}

void kiln_release(kiln_job *job) {
  if (!job) return;
  pthread_mutex_lock(&job->engine->guard);
  job->is_released = true;
  withdraw(job);
  pthread_mutex_unlock(&job->engine->guard);
  kiln__enqueue(job->engine, &job->release);
}

static void unlock(void *guard) {
  pthread_mutex_unlock(guard);
}

static kiln_status await(kiln_job *job, double seconds) {
  kiln_engine *engine = job->engine;
  int64_t end = kiln__clock(CLOCK_MONOTONIC) + (int64_t)(seconds * 1e9);
  struct timespec deadline = {end / 1000000000, end % 1000000000};
  pthread_mutex_lock(&engine->guard);
  pthread_cleanup_push(unlock, &engine->guard);
  while (job->status == KILN_PENDING && kiln__have_thread(engine) && seconds > 0 &&
         pthread_cond_timedwait(&engine->finished, &engine->guard, &deadline) == 0) {
  }
  pthread_cleanup_pop(false);
  kiln_status status = job->status;
  pthread_mutex_unlock(&engine->guard);
  return status;
}

static kiln_status refuse(kiln_error **error, const char *kind, const char *message) {
  kiln__fail(error, kind, message);
  return KILN_FAILED;
}

kiln_status kiln_wait(kiln_job *job, double seconds, kiln_error **error) {
  if (!job) return refuse(error, "system", "there was no memory or thread for a job");
  kiln_status status = await(job, 0);
  if (status == KILN_PENDING && seconds != 0) {
    if (!kiln__may_wait(job->engine)) return refuse(error, "usage", KILN__IN_CALLBACK);
    if (seconds < 0) kiln__work(job->engine, false);
    status = await(job, seconds >= 0 && seconds < WAIT_MAX_SECONDS ? seconds : WAIT_MAX_SECONDS);
  }
  if (status == KILN_PENDING && seconds < 0)
    return refuse(error, "system", "the engine cannot start its thread");
  if (status == KILN_FAILED) kiln__fail_with(error, kiln__view(&job->failure));
  return status;
}

int kiln_fd(kiln_engine *engine) {
  pthread_mutex_lock(&engine->guard);
  engine->wants_herald = true;
  kiln__have_thread(engine);
  kiln__update_herald(engine);
  pthread_mutex_unlock(&engine->guard);
  return engine->herald;
}

kiln_job *kiln_next(kiln_engine *engine) {
  pthread_mutex_lock(&engine->guard);
  kiln__have_thread(engine);
  kiln_job *job = TAILQ_FIRST(&engine->announced);
  if (job) withdraw(job);
  pthread_mutex_unlock(&engine->guard);
  return job;
}

void *kiln_tag(const kiln_job *job) {
  return job ? job->tag : NULL;
}
