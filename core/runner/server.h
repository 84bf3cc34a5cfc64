/* The runner is a process that serves one host. It reads requests (messages.h) from the socket that
 * is its standard input, queues their jobs (queue.h), and writes the replies to the same socket. */
#pragma once

#include <sys/types.h>

/* Serves until the host has gone or has left the runner idle, and returns the exit status.
 *
 *   folder  the cache folder
 *   outer   "", or a cache in whose scratch space `folder` lies and whose slots the jobs share
 *   helper  the path of kiln-runner
 *   client  the process that the jobs are for; if it runs under make, its jobserver is used */
int kiln__serve_main(const char *folder, const char *outer, const char *helper, pid_t client);
