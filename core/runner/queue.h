/* The runner's queue: which request runs next, and what becomes of its answer.
 *
 * Equal requests are not merged. The later one steps aside while the earlier holds the key, and
 * then finds its entry, so it is validated like any hit and sees any edit made before it. */
#pragma once

#include "runner/jobserver.h"
#include "runner/messages.h"
#include "runner/pending.h"
#include "runner/slots.h"
#include "runner/throttle.h"

#include <uv.h>

typedef struct kiln__request kiln__request;

typedef struct {
  kiln__store *store;
  void (*reply)(double id, kiln__bytes answer);
  kiln__throttle throttle;
  kiln__tracing tracing;
  kiln__slots slots;
  kiln__jobserver jobserver;
  kiln__snapshot snapshot; /* younger than every request */
  kiln__backlog waiting;
  kiln__places running;
  uint64_t running_count, arrivals;
  uv_timer_t retry; /* Other processes' locks and tokens give no signal when they are freed. */
} kiln__queue;

void kiln__queue_init(kiln__queue *queue, kiln__store *store, void (*reply)(double, kiln__bytes));
/* Reads the rest of a "submit" message. Returns false if it is malformed. */
bool kiln__queue_submit(kiln__queue *queue, kiln__reader message);
void kiln__queue_cancel(kiln__queue *queue, double id);
void kiln__queue_cancel_all(kiln__queue *queue);
/* Ends what is cancelled, and answers or starts whatever can be. */
void kiln__queue_dispatch(kiln__queue *queue);

static inline bool kiln__queue_is_empty(const kiln__queue *queue) {
  return TAILQ_EMPTY(&queue->waiting.order) && TAILQ_EMPTY(&queue->running);
}
