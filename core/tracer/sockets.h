/* Detects a step that talks to other programs through sockets. The tracer cannot see what a server
 * reads on the step's behalf, or what a client sends to it, so such a result is uncacheable. */
#pragma once

#include "tracer/tracee.h"

/* Reports that the step connects or sends to the socket address at `address` in its memory. */
void kiln__note_address(const kiln__stop *at, uint64_t address, uint64_t size);
/* Reports that the step sends `count` messages, laid out as for sendmmsg. Each may have an
 * address. */
void kiln__note_messages(const kiln__stop *at, uint64_t address, uint64_t count);
/* Reports that the step binds the socket `fd` to the socket address at `address`. */
void kiln__note_bind(const kiln__stop *at, int fd, uint64_t address, uint64_t size);
/* Reports that the step accepts a connection or receives a message on `fd`. */
void kiln__note_receive(const kiln__stop *at, int fd);
