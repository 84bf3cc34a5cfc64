/* Sends a few bytes through a Unix socket together with open descriptors. */
#pragma once

#include "base/buffer.h"

enum { KILN__PACKET_FDS_MAX = 3 };

/* `body` must not be empty, and `count` is at most KILN__PACKET_FDS_MAX. */
bool kiln__send_packet(int socket, kiln__bytes body, const int *fds, size_t count);
/* Waits for a packet whose body has exactly `size` bytes. Returns how many descriptors came with
 * it, or -1. They are closed on exec. */
int kiln__receive_packet(int socket, void *body, size_t size, int fds[KILN__PACKET_FDS_MAX]);
