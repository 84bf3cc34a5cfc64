/* One warm worker, as its keeper sees it. docs/guides/workers.md gives the protocol. */
#pragma once

#include "runner/messages.h"
#include "runner/worker/ancestry.h"
#include "tracer/tracer.h"

typedef enum { KILN__NO_WORKER, KILN__WARMING, KILN__READY } kiln__warmth;

/* Starts as {0}. */
typedef struct {
  kiln__warmth warmth;
  kiln__process process;
  kiln__recorder recorder;
  kiln__lineage lineage;
  bool traced;
  int channel;
  kiln__buffer heard;    /* what has come on the channel */
  kiln__buffer question; /* a copy of the one it was started for; the recorder points into it */
  kiln__path folder;     /* its current folder, and its home */
  kiln__digest contents; /* of that, when it became ready */
} kiln__worker;

/* If it cannot be started, it ends like one that failed. */
void kiln__worker_start(kiln__worker *worker, kiln__store *store, kiln__bytes question,
                        bool traced);
/* Ends it and all that it started. */
kiln__outcome kiln__worker_stop(kiln__worker *worker);
/* Adds what it has printed so far. */
void kiln__worker_read_log(const kiln__worker *worker, kiln__buffer *log);
/* Its folder is in the store, and so is no input: what one job left there would reach the next
 * unseen. If that has been changed at all, this returns false and puts the worker in doubt. */
bool kiln__worker_check_folder(kiln__worker *worker);
/* Sends a message of a verb and some texts. */
void kiln__worker_tell(kiln__worker *worker, const char *verb, kiln__reader fields);
/* Reads what has come. Returns false if the worker has closed the channel. */
bool kiln__worker_listen(kiln__worker *worker);

typedef enum { KILN__NO_LINE, KILN__READY_LINE, KILN__NUMBER_LINE, KILN__WRONG_LINE } kiln__line;

/* Takes the next whole line that was heard: "ready" at first, and numbers from then on. */
kiln__line kiln__worker_take_line(kiln__worker *worker, long *number);
