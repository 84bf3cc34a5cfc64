/* Starts kiln's helper program without disturbing the host. It uses posix_spawn, so the host never
 * forks, and it needs no SIGCHLD handler. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* A started child. The host may reap it, and its pid may then be reused for one of the host's own
 * children. So the child is identified by `pidfd`, which is -1 only if a sandbox forbids pidfds. */
typedef struct {
  pid_t pid;
  int pidfd;
} kiln__spawned;

/* Starts argv[0] in a session of its own, with default signal handling. Its standard input is
 * `input`, or /dev/null if `input` is negative. It inherits no other descriptor. On failure the
 * reason is in errno. */
bool kiln__spawn(kiln__spawned *child, const char *const argv[], int input);
/* Forks a child that has no signal handlers, and whose standard streams are as kiln__spawn would
 * leave them. The child sees a pid of 0. This is only for kiln's own programs, and never a host. */
bool kiln__fork(kiln__spawned *child, int input);
/* Waits for the child to exit, and kills it after `seconds`. The host may have reaped it
 * already. */
void kiln__reap(const kiln__spawned *child, double seconds);
/* Forgets the child without waiting. A fork of the process that started it calls this in place of
 * kiln__reap. */
void kiln__disown(const kiln__spawned *child);
