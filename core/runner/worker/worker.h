/* The handle that a supervisor (supervisor.h) has on its warm worker. A warm worker (a fork server)
 * loads a compiler once, and forks for each step. This file starts and stops the worker, speaks its
 * protocol, and checks that no step has changed the folder that all the steps share.
 *
 * The worker has a socket as descriptor 3. docs/guides/workers.md describes the protocol in full:
 *
 *   to the worker    verb NUL count NUL (field NUL)...   `count` is the number of fields
 *   from the worker  "ready" LF at first, and then a decimal number and LF for each message
 *
 * "run" is answered with the pid of a fork, and "wait" with that fork's wait status. The protocol
 * is this simple so that a worker can be written in any language, even in a shell.
 *
 * "preload" asks for a child worker: a fork that loads something more, and then serves steps in
 * turn. A child speaks the same protocol on two pipes, which it opens through /proc.
 *
 * A fork of the root that has done its step may write "done PID FD" LF to the root's socket, and
 * wait. It is then sent either "run" or "exit", through the pipe that it has as that descriptor. */
#pragma once

#include "runner/messages.h"
#include "runner/worker/process_tree.h"
#include "tracer/tracer.h"

typedef enum { KILN__NO_WORKER, KILN__STARTING, KILN__READY } kiln__worker_state;

/* Initialise it to zero. */
typedef struct {
  kiln__worker_state state;
  kiln__recorder recorder; /* the worker's own dependencies, which every step inherits */
  kiln__buffer manifest;   /* those dependencies, as of `uses` uses of paths */
  uint64_t uses;
  int requests, answers; /* the supervisor's ends of the channel */
  int far_ends[2];       /* a child's ends, which stay open for it to find in /proc */
  kiln__buffer received; /* what the worker has answered, and is not yet parsed */
  kiln__buffer request;  /* a copy of the call that started it; the recorder points into this */
  kiln__path folder;     /* the worker's current folder and HOME */
  kiln__digest folder_digest; /* the state of the folder when the worker became ready */

  /* Only the root worker has these. Its children are processes in its tree. */
  kiln__process process;
  kiln__affinity affinity;
  kiln__process_tree tree;
  bool traced;
  int64_t start;         /* If it is not traced, this is when it started. */
  bool has_report;       /* It is not traced, and has reported its dependencies (deps/report.h). */
  kiln__path report_gap; /* what that report lacks, or "" */
} kiln__worker;

/* Starts the root worker that a request names. If that fails, `process.pid` is not above 0. */
void kiln__worker_start(kiln__worker *worker, kiln__store *store, kiln__bytes request);
/* Kills the root worker and all its descendants, and returns how it ended. */
kiln__outcome kiln__worker_stop(kiln__worker *worker);
/* Makes a folder and a channel for a child worker, and adds to `fields` those of the "preload"
 * message that will start it. Returns false on failure. The caller frees the child either way. */
bool kiln__worker_prepare_child(kiln__worker *child, kiln__store *store, kiln__bytes request,
                                const char *text, kiln__buffer *fields);
/* Removes the folder of a worker that has ended, and frees the handle's memory. */
void kiln__worker_free(kiln__worker *worker);
/* Appends what the root worker has printed so far. */
void kiln__worker_read_log(const kiln__worker *worker, kiln__buffer *log);
/* The worker's folder is in the cache folder, whose files are never recorded as dependencies. So a
 * file that one step left there could affect the next step unnoticed. This says whether the
 * folder has changed in any way since the worker became ready. */
bool kiln__worker_has_changed_folder(const kiln__worker *worker);
/* Brings `manifest` up to date. Returns false if a dependency has changed, or if the worker's
 * results are uncacheable for another reason. */
bool kiln__worker_update_manifest(kiln__worker *worker);
/* Sends a message to a descriptor such as a worker's `requests`, and returns false if it is not
 * taken. `fields` is a list of texts. */
bool kiln__worker_send(int requests, const char *verb, kiln__reader fields);
/* Reads what the worker has written. Once that has closed its end, `answers` is -1. */
void kiln__worker_receive(kiln__worker *worker);

typedef struct {
  enum {
    KILN__NO_LINE,
    KILN__READY_LINE,
    KILN__NUMBER_LINE,
    KILN__DONE_LINE,
    KILN__WRONG_LINE
  } kind;
  long number; /* the answer, or the pid of the fork that is done */
  long fd;     /* that fork's pipe */
} kiln__line;

/* Parses the next whole line that was received. */
kiln__line kiln__worker_take_line(kiln__worker *worker);
