#include "runner/queue.h"

#include "runner/child.h"
#include "runner/streams.h"

#include <stdlib.h>
#include <unistd.h>

enum { RETRIES = 2, EAGER_MILLISECONDS = 1, PATIENT_MILLISECONDS = 10 };

typedef struct {
  kiln__bytes message;
  kiln__job job;
} part;

struct kiln__request {
  TAILQ_ENTRY(kiln__request) link;
  kiln__queue *queue;
  double id, priority;
  part first, main;
  const part *next; /* which of the two is to run */
  unsigned kills;   /* A request that was killed runs again alone. */
  bool unwanted;
  kiln__child *child;
  char message[];
};

typedef enum { MOVED_ON, STEPPED_ASIDE, NO_ROOM, NO_TOKEN, NO_SLOT } outcome;

void kiln__queue_init(kiln__queue *queue, kiln__store *store, void (*reply)(double, kiln__bytes)) {
  queue->store = queue->slots.store = queue->snapshot.store = store;
  queue->reply = reply;
  queue->jobserver = kiln__jobserver_join(getenv("MAKEFLAGS"), getppid());
  TAILQ_INIT(&queue->waiting);
  TAILQ_INIT(&queue->running);
  uv_timer_init(uv_default_loop(), &queue->retry);
  queue->retry.data = queue;
}

/* A new request goes behind those of its priority; one that has run already goes before them. */
static void enqueue(kiln__request *request, bool is_new) {
  kiln__requests *waiting = &request->queue->waiting;
  kiln__request *ahead = TAILQ_LAST(waiting, kiln__requests);
  while (ahead &&
         (is_new ? ahead->priority < request->priority : ahead->priority <= request->priority))
    ahead = TAILQ_PREV(ahead, kiln__requests, link);
  if (ahead)
    TAILQ_INSERT_AFTER(waiting, ahead, request, link);
  else
    TAILQ_INSERT_HEAD(waiting, request, link);
}

static bool read_request(kiln__request *request, kiln__reader in) {
  request->id = kiln__take_number(&in);
  request->priority = kiln__take_number(&in);
  request->main.message = kiln__take_bytes(&in);
  request->first.message = kiln__take_bytes(&in);
  request->next = request->first.message.size ? &request->first : &request->main;
  return !in.bad && kiln__job_read(request->main.message, &request->main.job) &&
         (request->next == &request->main ||
          kiln__job_read(request->first.message, &request->first.job));
}

bool kiln__queue_submit(kiln__queue *queue, kiln__reader message) {
  kiln__bytes text = kiln__rest(message);
  kiln__request *request = kiln__allocate(sizeof *request + text.size);
  request->queue = queue;
  text.at = memcpy(request->message, text.at, text.size);
  if (!read_request(request, kiln__read(text))) {
    free(request);
    return false;
  }
  kiln__snapshot_clear(&queue->snapshot);
  enqueue(request, true);
  return true;
}

static kiln__request *first_with_key(const kiln__requests *list, kiln__digest key) {
  kiln__request *each;
  TAILQ_FOREACH(each, list, link) {
    if (kiln__same(each->next->job.key, key)) break;
  }
  return each;
}

static void remove_waiting(kiln__request *request) {
  TAILQ_REMOVE(&request->queue->waiting, request, link);
  free(request);
}

/* A job runs on for as long as any request wants its key. */
static void end_unwanted(kiln__queue *queue) {
  kiln__request *each;
  TAILQ_FOREACH(each, &queue->running, link) {
    if (each->unwanted && !first_with_key(&queue->waiting, each->next->job.key))
      kiln__child_cancel(each->child);
  }
}

void kiln__queue_cancel(kiln__queue *queue, double id) {
  kiln__request *each;
  TAILQ_FOREACH(each, &queue->running, link) each->unwanted |= each->id == id;
  TAILQ_FOREACH(each, &queue->waiting, link) {
    if (each->id == id) break;
  }
  if (each) remove_waiting(each);
  end_unwanted(queue);
}

void kiln__queue_cancel_all(kiln__queue *queue) {
  for (kiln__request *each = TAILQ_FIRST(&queue->waiting), *next; each; each = next) {
    next = TAILQ_NEXT(each, link);
    remove_waiting(each);
  }
  kiln__request *each;
  TAILQ_FOREACH(each, &queue->running, link) each->unwanted = true;
  end_unwanted(queue);
}

/* However a first job ended, it is not tried again for the others that waited on it. */
static void pass_first(kiln__request *request) {
  kiln__request *each;
  TAILQ_FOREACH(each, &request->queue->waiting, link) {
    if (kiln__same(each->next->job.key, request->first.job.key)) each->next = &each->main;
  }
  request->next = &request->main;
}

/* Returns whether the job was killed, or its process died without an answer. */
static bool learn_from(kiln__queue *queue, kiln__bytes text) {
  kiln__answer answer;
  kiln__entry entry;
  if (!kiln__answer_read(text, &answer) || !kiln__entry_read(answer.entry, &entry)) {
    kiln__presence_sweep(queue->store);
    return true;
  }
  if (answer.unwatchable) queue->watching = KILN__UNWATCHABLE;
  if (answer.compiled) kiln__throttle_finished(&queue->throttle, answer.memory);
  return entry.verdict == KILN__KILLED;
}

static void deliver(const kiln__request *request, kiln__bytes text) {
  kiln__answer answer;
  kiln__buffer failure = {0};
  if (!kiln__answer_read(text, &answer)) {
    kiln__answer_failure(&failure, &request->main.job, KILN__KILLED, "its job process was killed");
    text = kiln__view(&failure);
  }
  request->queue->reply(request->id, text);
  kiln__buffer_free(&failure);
}

static void on_child_ended(void *context, kiln__bytes answer) {
  kiln__request *request = context;
  kiln__queue *queue = request->queue;
  bool killed = learn_from(queue, answer) && !request->unwanted;
  bool is_first = request->next == &request->first;
  if (killed) kiln__throttle_killed(&queue->throttle, queue->running_count);
  TAILQ_REMOVE(&queue->running, request, link);
  queue->running_count--;
  if (is_first && !request->unwanted) pass_first(request);
  if (!request->unwanted && (is_first || (killed && request->kills++ < RETRIES))) {
    enqueue(request, false);
  } else {
    if (!request->unwanted) deliver(request, answer);
    free(request);
  }
  kiln__queue_dispatch(queue);
}

static kiln__bytes look_up(kiln__queue *queue, const kiln__job *job, kiln__buffer *room) {
  return kiln__job_lookup(job, queue->watching, &queue->snapshot, job->key, room);
}

static bool borrows_slot(const kiln__queue *queue) {
  return queue->watching == KILN__WATCHED_FROM_OUTSIDE;
}

/* Answers the request, or skips its first job, if another process has made that. */
static bool try_lookup(kiln__request *request) {
  kiln__queue *queue = request->queue;
  kiln__buffer room = {0}, text = {0};
  kiln__bytes record = look_up(queue, &request->main.job, &room);
  if (record.size) {
    kiln__answer_write(&text, &(kiln__answer){.entry = record, .doubt = ""});
    deliver(request, kiln__view(&text));
  } else if (request->next == &request->first && look_up(queue, &request->first.job, &room).size) {
    request->next = &request->main;
  }
  kiln__buffer_free(&room);
  kiln__buffer_free(&text);
  return record.size;
}

static bool has_room_for(const kiln__request *request) {
  const kiln__queue *queue = request->queue;
  if (queue->running_count == 0) return true;
  if (borrows_slot(queue) || request->kills || TAILQ_FIRST(&queue->running)->kills) return false;
  return queue->running_count < kiln__throttle_width(&queue->throttle);
}

static void start(kiln__request *request, kiln__ticket ticket) {
  kiln__queue *queue = request->queue;
  TAILQ_REMOVE(&queue->waiting, request, link);
  TAILQ_INSERT_TAIL(&queue->running, request, link);
  queue->running_count++;
  request->child =
      kiln__child_start(queue->store, request->next->message, request->next->job.timeout, ticket,
                        queue->watching, on_child_ended, request);
}

static bool is_running(const kiln__request *request) {
  return first_with_key(&request->queue->running, request->next->job.key);
}

static outcome consider(kiln__request *request) {
  kiln__queue *queue = request->queue;
  if (is_running(request)) return MOVED_ON;
  if (try_lookup(request)) {
    remove_waiting(request);
    return MOVED_ON;
  }
  if (is_running(request)) return MOVED_ON; /* The lookup may have moved it on to its main job. */
  if (!has_room_for(request)) return NO_ROOM;
  if (!kiln__jobserver_fit(&queue->jobserver, queue->running_count + 1)) return NO_TOKEN;
  kiln__ticket ticket = {-1, 0};
  kiln__grant grant = borrows_slot(queue)
                          ? KILN__GRANTED
                          : kiln__take_ticket(&queue->slots, (unsigned)queue->throttle.jobs,
                                              request->next->job.key, &ticket);
  if (grant != KILN__GRANTED) return grant == KILN__CLAIMED ? STEPPED_ASIDE : NO_SLOT;
  start(request, ticket);
  return MOVED_ON;
}

static void on_retry(uv_timer_t *timer) {
  kiln__queue_dispatch(timer->data);
}

void kiln__queue_dispatch(kiln__queue *queue) {
  outcome last = MOVED_ON;
  const kiln__request *aside = NULL;
  for (kiln__request *each = TAILQ_FIRST(&queue->waiting), *next; each && last < NO_ROOM;
       each = next) {
    next = TAILQ_NEXT(each, link);
    if (aside && kiln__same(aside->next->job.key, each->next->job.key)) continue;
    if ((last = consider(each)) == STEPPED_ASIDE) aside = each;
  }
  if (last != NO_SLOT) kiln__yield_turn(&queue->slots);
  kiln__jobserver_fit(&queue->jobserver, queue->running_count);
  uv_timer_stop(&queue->retry);
  if (aside || last > NO_ROOM)
    uv_timer_start(&queue->retry, on_retry,
                   queue->slots.has_turn ? EAGER_MILLISECONDS : PATIENT_MILLISECONDS, 0);
}
