/* The channel on which job processes call a supervisor (supervisor.h) to run their warm steps.
 *
 * All the job processes of a runner share one socket to each supervisor, so a call brings its own
 * means of reply. The caller passes two descriptors: a memfd and one end of a socket pair. The
 * memfd holds the request and later the reply, so that neither side blocks on a large message. The
 * supervisor sends one byte on the socket when the reply is ready. The caller shuts the socket down
 * to cancel the call, which the kernel also does if the caller dies.
 *
 * Both messages have named fields (base/named_fields.h), and "?" marks a flag:
 *
 *   request = job worker preloads traced? arguments
 *   reply   = untraceable? resists_tracing? is_short_elsewhere? error status signal crash shortage
 *             memory fault uncacheable_reason has_report? report_gap manifest log
 */
#pragma once

#include "tracer/tracer.h"

typedef struct {
  kiln__bytes job;     /* the job's message */
  kiln__reader worker; /* the worker's command */
  kiln__reader preloads;
  bool traced;
  /* The fields of the worker's "run" message. With none, the call only waits for the worker. */
  kiln__reader arguments;
} kiln__call_request;

typedef struct {
  kiln__outcome outcome;
  const char *fault;              /* what the worker itself did wrong, or "" */
  const char *uncacheable_reason; /* or "" */
  bool has_report;                /* The worker has reported its own dependencies. */
  const char *report_gap;         /* what that report lacks (deps/report.h), or "" */
  kiln__bytes manifest;           /* the dependencies of both the worker and the step */
  kiln__bytes log;                /* what the worker printed, if it failed */
} kiln__call_reply;

/* The descriptors of one call. */
typedef struct {
  int memfd, socket;
} kiln__call_fds;

/* Makes a call, and waits for the reply, which lies in `room`. Once `progress` is interrupted, it
 * cancels the call and waits only briefly. Returns false if no reply came. */
bool kiln__call_supervisor(int channel, const kiln__call_request *request,
                           const kiln__progress *progress, kiln__buffer *room,
                           kiln__call_reply *reply);
/* Receives the next call, and adds its request to `message`. Returns false if no caller is left. */
bool kiln__accept_call(int channel, kiln__call_fds *fds, kiln__buffer *message);
/* Returns false if the message is malformed. The request points into the message. */
bool kiln__call_request_read(kiln__bytes message, kiln__call_request *request);
/* Sends the reply, and closes the call's descriptors. */
void kiln__reply_to_call(kiln__call_fds fds, const kiln__call_reply *reply);
