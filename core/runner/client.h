/* The host's end of its connection to a runner. A message is one text (runner/messages.h). */
#pragma once

#include "base/spawn.h"
#include "base/wire.h"

/* Starts as {0}. */
typedef struct {
  kiln__spawned runner;
  pid_t owner; /* 0 when there is no runner */
  int socket;
  kiln__buffer inbox;
  size_t taken; /* how much of the inbox has been handed out */
} kiln__client;

typedef enum { KILN__RECEIVED, KILN__SILENT, KILN__LOST } kiln__reception;

bool kiln__client_start(kiln__client *client, const char *const argv[]);
/* Lets the runner end its jobs and clear up. In a forked child, only lets go of the parent's. */
void kiln__client_stop(kiln__client *client);
/* Returns false if the runner is gone, which `receive` goes on to report. */
bool kiln__client_send(kiln__client *client, kiln__bytes framed);
/* Waits until a message comes, a signal does, or `seconds` pass. The message lasts until the next
 * call. */
kiln__reception kiln__client_receive(kiln__client *client, double seconds, kiln__bytes *message);
