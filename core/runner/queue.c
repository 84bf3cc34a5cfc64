#include "runner/queue.h"

#include "base/clock.h"
#include "runner/child.h"
#include "runner/streams.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

enum { RETRIES = 2, EAGER_MILLISECONDS = 1, PATIENT_MILLISECONDS = 10 };

static const double PRESENCE_TRUST_SECONDS = 0.1;

struct kiln__request {
  kiln__place place;
  kiln__queue *queue;
  kiln__job first, main;
  const kiln__job *next;       /* which of the two is to run */
  unsigned kills;              /* A request that was killed runs again alone. */
  uint64_t arrival, departure; /* the queue's `arrivals` when it came, and when it last started */
  double looked_up_at;
  bool unwanted;
  kiln__child *child;
  char message[];
};

typedef enum { MOVED_ON, STEPPED_ASIDE, NO_ROOM, NO_TOKEN, NO_SLOT } outcome;

void kiln__queue_init(kiln__queue *queue, kiln__store *store, void (*reply)(double, kiln__bytes)) {
  queue->store = queue->slots.store = queue->snapshot.store = store;
  queue->reply = reply;
  TAILQ_INIT(&queue->waiting.order);
  TAILQ_INIT(&queue->running);
  uv_timer_init(uv_default_loop(), &queue->retry);
  queue->retry.data = queue;
}

static kiln__request *first_of(const kiln__places *list) {
  return (kiln__request *)TAILQ_FIRST(list);
}

static kiln__request *after(const kiln__request *request) {
  return (kiln__request *)TAILQ_NEXT(&request->place, link);
}

static bool read_request(kiln__request *request, kiln__reader in) {
  request->place.id = kiln__take_number(&in);
  request->place.priority = kiln__take_number(&in);
  kiln__bytes main = kiln__take_bytes(&in), first = kiln__take_bytes(&in);
  request->next = first.size ? &request->first : &request->main;
  return !in.bad && !isnan(request->place.priority) && kiln__job_read(main, &request->main) &&
         (request->next == &request->main || kiln__job_read(first, &request->first));
}

bool kiln__queue_submit(kiln__queue *queue, kiln__reader message) {
  kiln__bytes text = kiln__rest(message);
  kiln__request *request = kiln__allocate(sizeof *request + text.size);
  request->queue = queue;
  request->arrival = ++queue->arrivals;
  text.at = memcpy(request->message, text.at, text.size);
  if (!read_request(request, kiln__read(text))) {
    free(request);
    return false;
  }
  kiln__snapshot_clear(&queue->snapshot);
  kiln__backlog_add(&queue->waiting, &request->place, true);
  return true;
}

static bool has_key(const kiln__places *list, kiln__digest key) {
  const kiln__request *each = first_of(list);
  while (each && !kiln__same(each->next->key, key)) each = after(each);
  return each;
}

static void remove_waiting(kiln__request *request) {
  kiln__backlog_remove(&request->queue->waiting, &request->place);
  free(request);
}

/* A job runs on for as long as any request wants its key. */
static void end_unwanted(kiln__queue *queue) {
  for (kiln__request *each = first_of(&queue->running); each; each = after(each))
    if (each->unwanted && !has_key(&queue->waiting.order, each->next->key))
      kiln__child_cancel(each->child);
}

void kiln__queue_cancel(kiln__queue *queue, double id) {
  kiln__place *waiting = kiln__backlog_find(&queue->waiting, id);
  if (waiting) remove_waiting((kiln__request *)waiting);
  for (kiln__request *each = first_of(&queue->running); each; each = after(each))
    each->unwanted |= each->place.id == id;
}

void kiln__queue_cancel_all(kiln__queue *queue) {
  for (kiln__request *each = first_of(&queue->waiting.order), *next; each; each = next) {
    next = after(each);
    remove_waiting(each);
  }
  for (kiln__request *each = first_of(&queue->running); each; each = after(each))
    each->unwanted = true;
}

/* However a first job ended, it is not tried again for the others that waited on it. */
static void pass_first(kiln__request *request) {
  for (kiln__request *each = first_of(&request->queue->waiting.order); each; each = after(each))
    if (kiln__same(each->next->key, request->first.key)) each->next = &each->main;
  request->next = &request->main;
}

/* Returns whether the job was killed, or its process died without an answer. */
static bool learn_from(kiln__queue *queue, kiln__bytes text) {
  kiln__answer answer;
  kiln__entry entry;
  if (!kiln__answer_read(text, &answer) || !kiln__entry_read(answer.entry, &entry)) {
    kiln__store_sweep(queue->store);
    return true;
  }
  if (answer.untraceable) queue->tracing = KILN__UNTRACEABLE;
  if (answer.compiled) kiln__throttle_finished(&queue->throttle, answer.memory);
  return entry.status == KILN__KILLED;
}

static void deliver(const kiln__request *request, kiln__bytes text) {
  kiln__answer answer;
  kiln__buffer failure = {0};
  if (!kiln__answer_read(text, &answer)) {
    kiln__answer_failure(&failure, &request->main, KILN__KILLED, "its job process was killed");
    text = kiln__view(&failure);
  }
  request->queue->reply(request->place.id, text);
  kiln__buffer_free(&failure);
}

static bool is_unstored_failure(kiln__bytes text) {
  kiln__answer answer;
  kiln__entry entry;
  return !kiln__answer_read(text, &answer) || !kiln__entry_read(answer.entry, &entry) ||
         (entry.status != KILN__BUILT && entry.source == KILN__UNCACHED);
}

/* Its twins would find no entry, and each would sit out the same timeout in turn. One that came
 * after the job began must run still, since an edit may have come in between. */
static void share_failure(const kiln__request *failed, kiln__bytes answer) {
  kiln__bytes job = failed->main.message;
  for (kiln__request *each = first_of(&failed->queue->waiting.order), *next; each; each = next) {
    next = after(each);
    if (each->arrival > failed->departure || each->main.message.size != job.size ||
        memcmp(each->main.message.at, job.at, job.size) != 0)
      continue;
    deliver(each, answer);
    remove_waiting(each);
  }
}

static void on_child_ended(void *context, kiln__bytes answer) {
  kiln__request *request = context;
  kiln__queue *queue = request->queue;
  bool killed = learn_from(queue, answer) && !request->unwanted;
  bool is_first = request->next == &request->first;
  if (killed) kiln__throttle_killed(&queue->throttle, queue->running_count);
  TAILQ_REMOVE(&queue->running, &request->place, link);
  queue->running_count--;
  if (is_first && !request->unwanted) pass_first(request);
  if (!request->unwanted && (is_first || (killed && request->kills++ < RETRIES))) {
    kiln__backlog_add(&queue->waiting, &request->place, false);
  } else {
    if (!request->unwanted) deliver(request, answer);
    if (!request->unwanted && is_unstored_failure(answer)) share_failure(request, answer);
    free(request);
  }
  kiln__queue_dispatch(queue);
}

/* What is built first may be large, and is hashed by the job that uses it. */
static kiln__bytes look_up(kiln__request *request, const kiln__job *job, kiln__buffer *room) {
  kiln__queue *queue = request->queue;
  kiln__query query = {.ignores_outputs = job == &request->first};
  return kiln__job_lookup(job, queue->tracing, &queue->snapshot, job->key, query, room);
}

static bool borrows_slot(const kiln__queue *queue) {
  return queue->tracing == KILN__TRACED_FROM_OUTSIDE;
}

/* One that waits on others is considered often, and the presence filter spares most of those
 * lookups. */
static bool is_worth_looking_up(const kiln__request *request) {
  const kiln__store *store = request->queue->store;
  return kiln__now() - request->looked_up_at > PRESENCE_TRUST_SECONDS ||
         kiln__presence_has(&store->presence, request->main.key) ||
         (request->next == &request->first &&
          kiln__presence_has(&store->presence, request->first.key));
}

/* Answers the request, or skips its first job, if another process has made that. */
static bool try_lookup(kiln__request *request) {
  kiln__buffer room = {0}, text = {0};
  request->looked_up_at = kiln__now();
  kiln__bytes record = look_up(request, &request->main, &room);
  if (record.size) {
    kiln__answer_write(&text, &(kiln__answer){.entry = record});
    deliver(request, kiln__view(&text));
  } else if (request->next == &request->first && look_up(request, &request->first, &room).size) {
    request->next = &request->main;
  }
  kiln__buffer_free(&room);
  kiln__buffer_free(&text);
  return record.size;
}

static bool runs_alone(const kiln__request *request) {
  return request->kills || request->next->alone;
}

static bool has_room_for(const kiln__request *request) {
  const kiln__queue *queue = request->queue;
  if (queue->running_count == 0) return true;
  if (borrows_slot(queue) || runs_alone(request) || runs_alone(first_of(&queue->running)))
    return false;
  return queue->running_count < kiln__throttle_width(&queue->throttle);
}

static void start(kiln__request *request, kiln__ticket ticket) {
  kiln__queue *queue = request->queue;
  kiln__backlog_remove(&queue->waiting, &request->place);
  TAILQ_INSERT_TAIL(&queue->running, &request->place, link);
  queue->running_count++;
  request->departure = queue->arrivals;
  request->child = kiln__child_start(queue->store, request->next, ticket, queue->tracing,
                                     on_child_ended, request);
}

static bool is_running(const kiln__request *request) {
  return has_key(&request->queue->running, request->next->key);
}

static outcome consider(kiln__request *request) {
  kiln__queue *queue = request->queue;
  if (!kiln__takes_shortcut(&request->main, queue->tracing)) request->next = &request->main;
  if (is_running(request)) return MOVED_ON;
  if (is_worth_looking_up(request) && try_lookup(request)) {
    remove_waiting(request);
    return MOVED_ON;
  }
  if (is_running(request)) return MOVED_ON; /* The lookup may have moved it on to its main job. */
  if (!has_room_for(request)) return NO_ROOM;
  if (!kiln__jobserver_fit(&queue->jobserver, queue->running_count + 1)) return NO_TOKEN;
  kiln__ticket ticket = {-1, 0};
  unsigned width = request->next->alone ? 0 : (unsigned)queue->throttle.jobs;
  kiln__grant grant = borrows_slot(queue)
                          ? KILN__GRANTED
                          : kiln__take_ticket(&queue->slots, width, request->next->key, &ticket);
  if (grant != KILN__GRANTED) return grant == KILN__CLAIMED ? STEPPED_ASIDE : NO_SLOT;
  start(request, ticket);
  return MOVED_ON;
}

static kiln__bytes key_of(const kiln__request *request) {
  return (kiln__bytes){(const char *)&request->next->key, sizeof(kiln__digest)};
}

static void on_retry(uv_timer_t *timer) {
  kiln__queue_dispatch(timer->data);
}

void kiln__queue_dispatch(kiln__queue *queue) {
  outcome last = MOVED_ON;
  kiln__map claimed = {0}; /* Others' claims are asked about once, however many wait on them. */
  bool stepped_aside = false;
  end_unwanted(queue);
  for (kiln__request *each = first_of(&queue->waiting.order), *next; each && last < NO_ROOM;
       each = next) {
    next = after(each);
    if (kiln__map_find(&claimed, key_of(each)) || (last = consider(each)) != STEPPED_ASIDE)
      continue;
    kiln__map_add(&claimed, key_of(each), 0);
    stepped_aside = true;
  }
  kiln__map_free(&claimed);
  if (last != NO_SLOT) kiln__yield_turn(&queue->slots);
  kiln__jobserver_fit(&queue->jobserver, queue->running_count);
  uv_timer_stop(&queue->retry);
  if (stepped_aside || last > NO_ROOM)
    uv_timer_start(&queue->retry, on_retry,
                   queue->slots.has_turn ? EAGER_MILLISECONDS : PATIENT_MILLISECONDS, 0);
}
