/* The runner: serves one host, on the socket that is its standard input. */
#pragma once

#include <sys/types.h>

/* Returns when the host has gone, or has left it idle. */
/* `customer` is the process that the jobs are for, and whose make has the jobserver.
 * Unless `outer` is "", the store lies in the host's scratch folder in that cache. */
int kiln__serve_main(const char *folder, const char *outer, const char *helper, pid_t customer);
