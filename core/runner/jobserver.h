/* A client of GNU make's jobserver, so that a host that runs under `make -j` shares make's limit.
 * The jobserver is a pipe that holds one byte, a token, for each job that may start. A client runs
 * one job for free, and reads a token for each further job, which it writes back afterwards. */
#pragma once

#include "base/files.h"

/* A jobserver is either a named pipe, or two descriptors that its clients inherit. */
typedef struct {
  kiln__path fifo;          /* It is "" if there is none. */
  long read_end, write_end; /* They are negative if there are none. */
} kiln__jobserver_address;

typedef struct {
  int fd;              /* It is -1 if there is no jobserver. */
  kiln__buffer tokens; /* the tokens that this client holds */
} kiln__jobserver;

/* Reads the jobserver's address from `makeflags`, which is the value of MAKEFLAGS or NULL. */
void kiln__jobserver_find(const char *makeflags, kiln__jobserver_address *address);
/* Joins the jobserver that `makeflags` names, which process `host` inherited. */
kiln__jobserver kiln__jobserver_join(const char *makeflags, pid_t host);
/* Takes or returns tokens to suit this many jobs. Returns false if too few tokens are free. */
bool kiln__jobserver_fit(kiln__jobserver *server, size_t jobs);
