/* A client of GNU make's jobserver: one job is free, and each beyond it needs a token. */
#pragma once

#include "base/buffer.h"

#include <sys/types.h>

typedef struct {
  int fd; /* -1 if there is no jobserver */
  kiln__buffer tokens;
} kiln__jobserver;

/* Joins the jobserver that MAKEFLAGS names, as process `host` inherited it. */
kiln__jobserver kiln__jobserver_join(const char *makeflags, pid_t host);
/* Takes or gives back tokens to suit this many jobs. Returns false if too few are to be had. */
bool kiln__jobserver_fit(kiln__jobserver *server, size_t jobs);
