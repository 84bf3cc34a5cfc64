/* Starting kiln's own helper without disturbing the host. */
#pragma once

#include <sys/types.h>

/* Starts argv[0] in its own session with default signals, `input` (or nothing, if negative) as
 * descriptor 0, and no other descriptor of the host's. Returns -1 and sets errno on failure. */
pid_t kiln__spawn(const char *const argv[], int input);
/* Waits for such a child, and kills it if it outlasts `seconds`. The host may reap it first. */
void kiln__reap(pid_t pid, double seconds);
