/* The runner's queue decides which request starts next, and what to do with each job's reply. A
 * request starts when the throttle, make's jobserver and the store's slots all allow another job.
 * A job that is killed, as by the out-of-memory killer, is retried with no other job beside it.
 *
 * Equal requests are never merged. If a key is already being built, a second request waits and then
 * does a normal lookup. It is validated like any cache hit, so it notices an edit that was made
 * between the two requests.
 *
 * Requests whose jobs have equal units (messages.h) are built in groups, one group for each slot.
 * Such a request is held for a moment while more keep arriving, so that a batch is divided evenly.
 * Any member that its group does not build is then built alone. */
#pragma once

#include "runner/jobserver.h"
#include "runner/messages.h"
#include "runner/pending.h"
#include "runner/slots.h"
#include "runner/throttle.h"

#include <uv.h>

/* Sends the host a response (messages.h), whose `kind` is "reply" or "note". */
typedef void kiln__reply_sender(const char *kind, double id, kiln__bytes body);

typedef struct {
  kiln__store *store;
  kiln__reply_sender *send_reply;
  kiln__throttle throttle;
  kiln__tracing tracing;
  kiln__slots slots;
  kiln__jobserver jobserver;
  kiln__snapshot snapshot; /* Each submit clears it, so it is never older than a request. */
  kiln__pending waiting;
  kiln__nodes running;
  uint64_t running_count; /* how many job processes run; a group is one */
  uint64_t group_count;   /* how many of those are groups */
  double company_at;      /* when the last request came that needs company */
  uint64_t arrivals;      /* how many requests have been submitted */
  uint64_t trimmed_at;    /* what `arrivals` was when the heap was last trimmed */
  uv_timer_t retry;       /* Locks and tokens that other processes free must be polled for. */
} kiln__queue;

/* Initialises a zeroed queue. */
void kiln__queue_init(kiln__queue *queue, kiln__store *store, kiln__reply_sender *send_reply);
/* Adds a copy of a "submit" request. Returns false if the request is malformed. */
bool kiln__queue_submit(kiln__queue *queue, kiln__bytes message);
void kiln__queue_cancel(kiln__queue *queue, double id);
void kiln__queue_cancel_all(kiln__queue *queue);
/* Stops the cancelled jobs, replies to the requests that are now cache hits, and starts as many
 * others as it may. Call it after submitting or cancelling. */
void kiln__queue_dispatch(kiln__queue *queue);

static inline bool kiln__queue_is_empty(const kiln__queue *queue) {
  return TAILQ_EMPTY(&queue->waiting.order) && TAILQ_EMPTY(&queue->running);
}
