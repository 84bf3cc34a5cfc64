/* One call on a keeper, from its arrival to its reply. */
#pragma once

#include "runner/worker/channel.h"
#include "runner/worker/worker.h"

#include <sys/queue.h>

typedef enum { KILN__QUEUED, KILN__FORKING, KILN__RUNNING, KILN__ENDED, KILN__REAPING } kiln__stage;

typedef struct kiln__visit {
  TAILQ_ENTRY(kiln__visit) link;
  kiln__call call;
  kiln__buffer question;
  kiln__reader fields;
  bool traced;
  bool trusts_worker; /* The worker was started after this arrived. */
  bool called_off;
  kiln__stage stage;
  pid_t pid;
  int pidfd;
  kiln__recorder recorder;
  kiln__outcome outcome;
} kiln__visit;

/* Fills in a zeroed visit from the next call. Returns false when no caller is left. */
bool kiln__visit_accept(kiln__visit *guest, int line, kiln__store *store);
/* Kills its job, if it has one yet, and all that the job started. */
void kiln__visit_kill(const kiln__visit *job, kiln__worker *worker);
/* The reply for a job that has run. Its facts lie in `room`. */
kiln__reply kiln__visit_result(kiln__visit *done, kiln__worker *worker, kiln__buffer *room);
/* Replies, and frees it. */
void kiln__visit_end(kiln__visit *done, const kiln__reply *reply);
