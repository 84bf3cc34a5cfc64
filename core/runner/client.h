/* The host's end of its connection to a runner. It starts the runner process, and sends and
 * receives whole messages (messages.h) on a socket. It uses no threads and no signals, because it
 * runs inside an arbitrary host program. */
#pragma once

#include "base/spawn.h"
#include "base/wire.h"

/* Initialise it to zero. */
typedef struct {
  kiln__spawned runner;
  pid_t owner; /* the process that started the runner, or 0 if there is no runner */
  int socket;
  kiln__buffer inbox;
  size_t taken; /* how many bytes of the inbox have been returned as messages */
} kiln__client;

typedef enum { KILN__RECEIVED, KILN__NO_MESSAGE, KILN__LOST } kiln__reception;

/* Returns false, with errno set, if the program cannot be started. */
bool kiln__client_start(kiln__client *client, const char *const argv[]);
/* Forks a runner, whose end of the socket is its standard input and whose other standard streams
 * are /dev/null. Returns as fork does. Only kiln's own programs may call this, and no host. */
pid_t kiln__client_fork(kiln__client *client);
/* Disconnects, and leaves the runner to go on by itself. */
void kiln__client_detach(kiln__client *client);
/* Disconnects, and waits for the runner to end its jobs and clean up. In a fork of the host, this
 * only closes the fork's copy of the socket. */
void kiln__client_stop(kiln__client *client);
/* Sends a message that is framed as a text. Returns false if the runner has gone. */
bool kiln__client_send(kiln__client *client, kiln__bytes framed);
/* Waits until a message arrives, a signal arrives, or `seconds` pass. The message stays valid until
 * the next call. */
kiln__reception kiln__client_receive(kiln__client *client, double seconds, kiln__bytes *message);
/* Converts seconds to a timeout for poll: whole milliseconds, rounded up, and at most a second. */
int kiln__poll_timeout(double seconds);
