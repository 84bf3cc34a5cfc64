/* Starting kiln's own helper without disturbing the host. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* Once the host has reaped a child, its number may come to be that of one of the host's own. So it
 * is known by `pidfd`, unless a sandbox forbids those and that is -1. */
typedef struct {
  pid_t pid;
  int pidfd;
} kiln__spawned;

/* Starts argv[0] in its own session with default signals, `input` (or nothing, if negative) as
 * descriptor 0, and no other descriptor of the host's. Sets errno on failure. */
bool kiln__spawn(kiln__spawned *child, const char *const argv[], int input);
/* Waits for such a child, and kills it if it outlasts `seconds`. The host may reap it first. */
void kiln__reap(const kiln__spawned *child, double seconds);
/* In place of that, in a fork of the process that started it. */
void kiln__disown(const kiln__spawned *child);
