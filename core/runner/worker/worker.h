/* One warm worker, as its keeper sees it. docs/workers.md gives the protocol. */
#pragma once

#include "runner/messages.h"
#include "watch/watch.h"

typedef enum { KILN__NO_WORKER, KILN__WARMING, KILN__READY } kiln__warmth;

/* Starts as {0}. */
typedef struct {
  kiln__warmth warmth;
  kiln__process process;
  kiln__recorder recorder;
  bool watched;
  int channel;
  kiln__buffer heard;    /* what has come on the channel */
  kiln__buffer question; /* a copy of the one it was started for; the recorder points into it */
  kiln__path folder;
} kiln__worker;

/* If it cannot be started, it ends like one that failed. */
void kiln__worker_start(kiln__worker *worker, kiln__store *store, kiln__bytes question,
                        bool watched);
/* Ends it and all that it started, and gives what it printed. */
kiln__ending kiln__worker_stop(kiln__worker *worker, kiln__buffer *log);
/* Sends a message of a verb and some texts. */
void kiln__worker_tell(kiln__worker *worker, const char *verb, kiln__reader fields);
/* Reads what has come. Returns false if the worker has closed the channel. */
bool kiln__worker_listen(kiln__worker *worker);
/* Takes the next whole line that was heard, as a number; "ready" is 0. */
bool kiln__worker_take_line(kiln__worker *worker, long *number);
