/* Schedules requests onto job processes. */
#include "runner/queue.h"

#include "base/clock.h"
#include "runner/child.h"
#include "runner/uv_helpers.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

enum {
  RETRIES_MAX = 2,            /* for a job that was killed */
  FAST_POLL_MILLISECONDS = 1, /* while this queue has reserved the next free slot */
  SLOW_POLL_MILLISECONDS = 10,
};

/* A waiting request is looked up at least this often, since the presence filter may be wrong. */
static const double LOOKUP_SECONDS = 0.1;

/* A submitted job, together with the prerequisite of its shortcut if that is to be built first. */
typedef struct {
  kiln__node node;
  kiln__queue *queue;
  kiln__job first, main;
  const kiln__job *next; /* whichever of the two jobs is to run next */
  unsigned kills;        /* how often its job has been killed */
  uint64_t arrival;      /* the queue's `arrivals` when the request came */
  uint64_t started;      /* the queue's `arrivals` when its job last started */
  double looked_up_at;
  bool cancelled;
  kiln__child *child;
  char message[]; /* The two jobs point into this. */
} build_request;

/* What came of trying to start a request. */
typedef enum {
  HANDLED,    /* It has started, has had its reply, or waits for one of this queue's jobs. */
  KEY_LOCKED, /* Another process is building its key. */
  NO_ROOM,    /* The throttle allows no more jobs. */
  NO_TOKEN,   /* make's jobserver allows no more jobs. */
  NO_SLOT,    /* Every slot of the store is leased. */
} start_result;

void kiln__queue_init(kiln__queue *queue, kiln__store *store, kiln__reply_sender *send_reply) {
  queue->store = queue->slots.store = queue->snapshot.store = store;
  queue->send_reply = send_reply;
  TAILQ_INIT(&queue->waiting.order);
  TAILQ_INIT(&queue->running);
  uv_timer_init(uv_default_loop(), &queue->retry);
  queue->retry.data = queue;
}

static build_request *head_of(const kiln__nodes *list) {
  return (build_request *)TAILQ_FIRST(list);
}

static build_request *after(const build_request *request) {
  return (build_request *)TAILQ_NEXT(&request->node, link);
}

static bool has_key(const kiln__nodes *list, kiln__digest key) {
  for (const build_request *each = head_of(list); each; each = after(each))
    if (kiln__same(each->next->key, key)) return true;
  return false;
}

static void drop_waiting(build_request *request) {
  kiln__pending_remove(&request->queue->waiting, &request->node);
  free(request);
}

/* ---- Submitting and cancelling ---- */

static bool read_request(build_request *request, kiln__bytes message) {
  kiln__fields in = kiln__read_fields(message);
  request->node.id = kiln__take_number(kiln__field(&in, "id"));
  request->node.priority = kiln__take_number(kiln__field(&in, "priority"));
  if (!kiln__job_read(kiln__take_bytes(kiln__field(&in, "job")), &request->main)) return false;
  request->next = &request->main;
  if (kiln__has_field(&in, "first")) {
    if (!kiln__job_read(kiln__take_bytes(kiln__field(&in, "first")), &request->first)) return false;
    request->next = &request->first;
  }
  return !in.cursor.bad && !isnan(request->node.priority);
}

bool kiln__queue_submit(kiln__queue *queue, kiln__bytes message) {
  build_request *request = kiln__allocate(sizeof *request + message.size);
  queue->arrivals++;
  request->queue = queue;
  request->arrival = queue->arrivals;
  memcpy(request->message, message.at, message.size);
  if (!read_request(request, (kiln__bytes){request->message, message.size})) {
    free(request);
    return false;
  }
  kiln__snapshot_clear(&queue->snapshot);
  kiln__pending_add(&queue->waiting, &request->node, true);
  return true;
}

/* A cancelled job runs on for as long as any waiting request wants its key. */
static void stop_cancelled_jobs(kiln__queue *queue) {
  for (build_request *each = head_of(&queue->running); each; each = after(each))
    if (each->cancelled && !has_key(&queue->waiting.order, each->next->key))
      kiln__child_cancel(each->child);
}

void kiln__queue_cancel(kiln__queue *queue, double id) {
  kiln__node *waiting = kiln__pending_find(&queue->waiting, id);
  if (waiting) drop_waiting((build_request *)waiting);
  for (build_request *each = head_of(&queue->running); each; each = after(each))
    if (each->node.id == id) each->cancelled = true;
}

void kiln__queue_cancel_all(kiln__queue *queue) {
  for (build_request *each = head_of(&queue->waiting.order), *next; each; each = next) {
    next = after(each);
    drop_waiting(each);
  }
  for (build_request *each = head_of(&queue->running); each; each = after(each))
    each->cancelled = true;
}

/* ---- When a job process ends ---- */

/* Moves on every request that waited for this prerequisite. Even if the prerequisite failed, it is
 * not tried again for them. */
static void finish_prerequisite(build_request *request) {
  for (build_request *each = head_of(&request->queue->waiting.order); each; each = after(each))
    if (kiln__same(each->next->key, request->first.key)) each->next = &each->main;
  request->next = &request->main;
}

static bool read_result(kiln__bytes message, kiln__reply *reply, kiln__entry *entry) {
  return kiln__reply_read(message, reply) && kiln__entry_read(reply->record, entry);
}

/* Updates what the queue knows about tracing and memory use. Returns true if a step was killed, or
 * if the job process died without replying. */
static bool learn_from_reply(kiln__queue *queue, kiln__bytes message) {
  kiln__reply reply;
  kiln__entry entry;
  if (!read_result(message, &reply, &entry)) {
    kiln__store_sweep(queue->store);
    return true;
  }
  if (reply.untraceable) queue->tracing = KILN__UNTRACEABLE;
  if (reply.compiled) kiln__throttle_finished(&queue->throttle, reply.memory);
  return entry.status == KILN__KILLED;
}

/* Sends the host a job's reply, or a failure if the job process did not write one. */
static void deliver(const build_request *request, kiln__bytes message) {
  kiln__reply reply;
  kiln__buffer failure = {0};
  if (!kiln__reply_read(message, &reply)) {
    kiln__reply_failure(&failure, &request->main, KILN__KILLED, "its job process was killed");
    message = kiln__view(&failure);
  }
  request->queue->send_reply(request->node.id, message);
  kiln__buffer_free(&failure);
}

static bool is_uncached_failure(kiln__bytes message) {
  kiln__reply reply;
  kiln__entry entry;
  if (!read_result(message, &reply, &entry)) return true;
  return entry.status != KILN__BUILT && entry.source == KILN__UNCACHED;
}

static bool has_same_job(const build_request *a, const build_request *b) {
  return a->main.message.size == b->main.message.size &&
         memcmp(a->main.message.at, b->main.message.at, a->main.message.size) == 0;
}

/* Gives an uncached failure to the identical requests that wait. They would find no entry, and each
 * would wait out the same timeout in turn. A request that came after the job started must still
 * run, because an edit may have come in between. */
static void share_failure(const build_request *failed, kiln__bytes reply) {
  for (build_request *each = head_of(&failed->queue->waiting.order), *next; each; each = next) {
    next = after(each);
    if (each->arrival > failed->started || !has_same_job(each, failed)) continue;
    deliver(each, reply);
    drop_waiting(each);
  }
}

static void on_child_ended(void *context, kiln__bytes reply) {
  build_request *request = context;
  kiln__queue *queue = request->queue;
  bool was_killed = learn_from_reply(queue, reply);
  if (was_killed && !request->cancelled)
    kiln__throttle_killed(&queue->throttle, queue->running_count);
  TAILQ_REMOVE(&queue->running, &request->node, link);
  queue->running_count--;
  if (request->cancelled) {
    free(request);
  } else if (request->next == &request->first) {
    finish_prerequisite(request);
    kiln__pending_add(&queue->waiting, &request->node, false);
  } else if (was_killed && request->kills < RETRIES_MAX) {
    request->kills++;
    kiln__pending_add(&queue->waiting, &request->node, false);
  } else {
    deliver(request, reply);
    if (is_uncached_failure(reply)) share_failure(request, reply);
    free(request);
  }
  kiln__queue_dispatch(queue);
}

/* ---- Starting jobs ---- */

/* A prerequisite's outputs may be large, so only the job that uses them verifies them. */
static kiln__bytes look_up(build_request *request, const kiln__job *job, kiln__buffer *room) {
  kiln__queue *queue = request->queue;
  kiln__query query = {.ignores_outputs = job == &request->first};
  return kiln__job_lookup(job, queue->tracing, &queue->snapshot, job->key, query, room);
}

/* A waiting request is considered often, and the presence filter spares most of those lookups. */
static bool is_worth_looking_up(const build_request *request) {
  const kiln__presence *filter = &request->queue->store->presence;
  if (kiln__now() - request->looked_up_at > LOOKUP_SECONDS) return true;
  if (kiln__presence_has(filter, request->main.key)) return true;
  return request->next == &request->first && kiln__presence_has(filter, request->first.key);
}

/* Replies and returns true if another job has built the request's key in the meantime. If another
 * job has built only the prerequisite, the request skips that. */
static bool reply_if_cached(build_request *request) {
  kiln__buffer room = {0}, reply = {0};
  request->looked_up_at = kiln__now();
  kiln__bytes record = look_up(request, &request->main, &room);
  if (record.size) {
    kiln__reply_write(&reply, &(kiln__reply){.record = record});
    deliver(request, kiln__view(&reply));
  } else if (request->next == &request->first && look_up(request, &request->first, &room).size) {
    request->next = &request->main;
  }
  kiln__buffer_free(&room);
  kiln__buffer_free(&reply);
  return record.size > 0;
}

/* A kiln inside another kiln's step runs one job at a time, in the slot of that step. */
static bool borrows_slot(const kiln__queue *queue) {
  return queue->tracing == KILN__TRACED_FROM_OUTSIDE;
}

static bool runs_alone(const build_request *request) {
  return request->kills || request->next->alone;
}

static bool has_room_for(const build_request *request) {
  const kiln__queue *queue = request->queue;
  if (queue->running_count == 0) return true;
  if (borrows_slot(queue) || runs_alone(request) || runs_alone(head_of(&queue->running)))
    return false;
  return queue->running_count < kiln__throttle_width(&queue->throttle);
}

static void start(build_request *request, kiln__slot_lease lease) {
  kiln__queue *queue = request->queue;
  kiln__pending_remove(&queue->waiting, &request->node);
  TAILQ_INSERT_TAIL(&queue->running, &request->node, link);
  queue->running_count++;
  request->started = queue->arrivals;
  request->child = kiln__child_start(queue->store, request->next, lease, queue->tracing,
                                     on_child_ended, request);
}

static bool is_key_running(const build_request *request) {
  return has_key(&request->queue->running, request->next->key);
}

static start_result try_start(build_request *request) {
  kiln__queue *queue = request->queue;
  if (!kiln__takes_shortcut(&request->main, queue->tracing)) request->next = &request->main;
  if (is_key_running(request)) return HANDLED;
  if (is_worth_looking_up(request) && reply_if_cached(request)) {
    drop_waiting(request);
    return HANDLED;
  }
  if (is_key_running(request)) return HANDLED; /* The lookup may have skipped the prerequisite. */
  if (!has_room_for(request)) return NO_ROOM;
  if (!kiln__jobserver_fit(&queue->jobserver, queue->running_count + 1)) return NO_TOKEN;
  kiln__slot_lease lease = {.fd = -1};
  if (!borrows_slot(queue)) {
    unsigned width = request->next->alone ? KILN__EXCLUSIVE : (unsigned)queue->throttle.jobs;
    kiln__grant grant = kiln__lease_slot(&queue->slots, width, request->next->key, &lease);
    if (grant == KILN__KEY_LOCKED) return KEY_LOCKED;
    if (grant == KILN__NO_SLOT) return NO_SLOT;
  }
  start(request, lease);
  return HANDLED;
}

static kiln__bytes key_of(const build_request *request) {
  return (kiln__bytes){(const char *)&request->next->key, sizeof(kiln__digest)};
}

static void on_retry(uv_timer_t *timer) {
  kiln__queue_dispatch(timer->data);
}

void kiln__queue_dispatch(kiln__queue *queue) {
  start_result last = HANDLED;
  kiln__map locked_keys = {0}; /* Each build lock is tested once, however many wait for it. */
  bool met_locked_key = false;
  stop_cancelled_jobs(queue);
  for (build_request *each = head_of(&queue->waiting.order), *next; each; each = next) {
    next = after(each);
    if (kiln__map_find(&locked_keys, key_of(each))) continue;
    last = try_start(each);
    if (last == HANDLED) continue;
    if (last != KEY_LOCKED) break;
    kiln__map_add(&locked_keys, key_of(each), 0);
    met_locked_key = true;
  }
  kiln__map_free(&locked_keys);
  if (last != NO_SLOT) kiln__drop_reservation(&queue->slots);
  kiln__jobserver_fit(&queue->jobserver, queue->running_count);
  uv_timer_stop(&queue->retry);
  if (met_locked_key || last == NO_TOKEN || last == NO_SLOT) {
    uint64_t delay = queue->slots.has_reservation ? FAST_POLL_MILLISECONDS : SLOW_POLL_MILLISECONDS;
    uv_timer_start(&queue->retry, on_retry, delay, 0);
  }
}
