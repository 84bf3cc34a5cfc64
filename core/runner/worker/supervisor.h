/* A supervisor is a process that starts one warm worker (worker.h) and traces it for its whole
 * life. A job process cannot do that, because the worker outlives the job and a process can have
 * only one tracer. Job processes call the supervisor (channel.h) to run their warm steps.
 *
 * Whatever a step's fork and its descendants touch is a dependency of that step (process_tree.h).
 * Whatever else is touched is a dependency of the worker, and so of every step. The supervisor
 * replaces the worker when one of those dependencies changes, or when the worker's folder does.
 *
 * A job's preloads lead down a tree of child workers, each of which is a fork of the one before. A
 * step runs in the last of them, and depends on what they all have touched. Only a stale child and
 * its descendants are replaced, so what the root and the other children have loaded stays warm. */
#pragma once

/* Serves the channel that is standard input until no process holds its other end, and returns the
 * exit status. `folder` is the cache folder, and `helper` is the path of kiln-runner. */
int kiln__supervisor_main(const char *folder, const char *helper);
