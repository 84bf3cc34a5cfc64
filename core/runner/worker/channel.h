/* The line on which job processes reach a keeper (keeper.h). A call is a memory file and a socket,
 * passed as descriptors. The file holds the question, and then the reply; the keeper closes the
 * socket when it has replied, and the caller shuts it to call the job off.
 *
 *   question  job, worker, watched, fields of the worker's "run" message (none, to wait only
 *             until it is ready)
 *   reply     unwatchable, resists tracing, error, status, signal, crash, shortage, short
 *             elsewhere, memory, fault, doubt, facts, worker's log
 */
#pragma once

#include "tracer/tracer.h"

typedef struct {
  int digest_cache, socket;
} kiln__call;

typedef struct {
  kiln__outcome outcome;
  const char *fault; /* what the worker itself did wrong, or "" */
  const char *uncacheable_reason;
  kiln__bytes manifest, log;
} kiln__reply;

/* Asks, and waits for the reply: only briefly, once `progress` is interrupted. It lies in `room`.
 */
bool kiln__call_keeper(int line, kiln__bytes question, const kiln__progress *progress,
                       kiln__buffer *room, kiln__reply *reply);
/* Returns false when no caller is left. */
bool kiln__accept_call(int line, kiln__call *call, kiln__buffer *question);
/* Replies, and closes the call. */
void kiln__end_call(kiln__call call, const kiln__reply *reply);
