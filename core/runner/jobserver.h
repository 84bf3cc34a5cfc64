/* A client of GNU make's jobserver, so that a host that runs under `make -j` shares make's limit.
 * The jobserver is a pipe that holds one byte, a token, for each job that may start. A client runs
 * one job for free, and reads a token for each further job, which it writes back afterwards. */
#pragma once

#include "base/buffer.h"

#include <sys/types.h>

typedef struct {
  int fd;              /* It is -1 if there is no jobserver. */
  kiln__buffer tokens; /* the tokens that this client holds */
} kiln__jobserver;

/* Joins the jobserver that `makeflags` names, which process `host` inherited. `makeflags` is the
 * value of MAKEFLAGS, and may be NULL. */
kiln__jobserver kiln__jobserver_join(const char *makeflags, pid_t host);
/* Takes or returns tokens to suit this many jobs. Returns false if too few tokens are free. */
bool kiln__jobserver_fit(kiln__jobserver *server, size_t jobs);
