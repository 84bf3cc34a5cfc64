/* Starts a runner on one end of a socket pair, and exchanges framed messages with it. */
#include "runner/client.h"

#include "base/files.h"

#include <errno.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

enum { CHUNK = 1 << 16 };
enum { EXIT_SECONDS = 5 }; /* how long a runner gets to clean up */
/* A wait is bounded because a signal does not end it if the signal comes just before the wait, or
 * goes to another thread. */
enum { WAIT_MAX_SECONDS = 1 };

/* Starts argv[0], or forks if `argv` is NULL. Returns as fork does. */
static pid_t start(kiln__client *client, const char *const argv[]) {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) return -1;
  int ours = kiln__lift(ends[0]);
  int theirs = kiln__lift(ends[1]);
  kiln__spawned runner = {.pid = -1};
  if (ours >= 0 && theirs >= 0) {
    if (argv)
      kiln__spawn(&runner, argv, theirs);
    else
      kiln__fork(&runner, theirs);
  }
  if (theirs >= 0) close(theirs);
  if (runner.pid <= 0 && ours >= 0) close(ours);
  if (runner.pid > 0) *client = (kiln__client){.runner = runner, .owner = getpid(), .socket = ours};
  return runner.pid;
}

bool kiln__client_start(kiln__client *client, const char *const argv[]) {
  return start(client, argv) > 0;
}

pid_t kiln__client_fork(kiln__client *client) {
  return start(client, NULL);
}

/* A fork of the host inherits the client, but must leave the runner to its parent. */
static bool is_connected(const kiln__client *client) {
  return client->owner == getpid();
}

static void disconnect(kiln__client *client) {
  if (client->owner) close(client->socket);
  kiln__buffer_free(&client->inbox);
  *client = (kiln__client){0};
}

void kiln__client_detach(kiln__client *client) {
  if (client->owner) kiln__disown(&client->runner);
  disconnect(client);
}

void kiln__client_stop(kiln__client *client) {
  if (!is_connected(client)) {
    kiln__client_detach(client);
    return;
  }
  shutdown(client->socket, SHUT_RDWR); /* A fork may hold a copy of the socket. */
  kiln__reap(&client->runner, EXIT_SECONDS);
  disconnect(client);
}

bool kiln__client_send(kiln__client *client, kiln__bytes framed) {
  if (!is_connected(client)) return false;
  for (size_t done = 0; done < framed.size;) {
    ssize_t size = TEMP_FAILURE_RETRY(
        send(client->socket, framed.at + done, framed.size - done, MSG_NOSIGNAL));
    if (size < 0) return false;
    done += (size_t)size;
  }
  return true;
}

/* Returns false if the inbox holds no further whole message. */
static bool take_message(kiln__client *client, kiln__bytes *message) {
  kiln__bytes inbox = kiln__view(&client->inbox);
  kiln__reader in = kiln__read((kiln__bytes){inbox.at + client->taken, inbox.size - client->taken});
  if (kiln__peek(&in) != KILN__TEXT) return false;
  *message = kiln__take_bytes(&in);
  client->taken = (size_t)(in.at - inbox.at);
  return true;
}

int kiln__poll_timeout(double seconds) {
  if (seconds <= 0) return 0;
  return (int)((seconds < WAIT_MAX_SECONDS ? seconds : WAIT_MAX_SECONDS) * 1e3 + 0.999);
}

kiln__reception kiln__client_receive(kiln__client *client, double seconds, kiln__bytes *message) {
  if (!is_connected(client)) return KILN__LOST;
  int milliseconds = kiln__poll_timeout(seconds);
  while (!take_message(client, message)) {
    kiln__consume(&client->inbox, client->taken);
    client->taken = 0;
    struct pollfd waiting = {.fd = client->socket, .events = POLLIN};
    if (poll(&waiting, 1, milliseconds) <= 0) return KILN__NO_MESSAGE;
    char *room = kiln__reserve(&client->inbox, CHUNK);
    ssize_t size = room ? TEMP_FAILURE_RETRY(recv(client->socket, room, CHUNK, 0)) : -1;
    if (size <= 0) return KILN__LOST;
    client->inbox.size += (size_t)size;
    milliseconds = 0;
  }
  return KILN__RECEIVED;
}
