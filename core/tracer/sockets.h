/* A step's sockets. What another process reads on its behalf, or sends it, cannot be an input. */
#pragma once

#include "tracer/tracee.h"

/* The step connects or sends to the address that lies at `address` in its memory. */
void kiln__note_address(const kiln__stop *at, uint64_t address, uint64_t size);
/* It sends messages that may each have an address, laid out as for sendmmsg. */
void kiln__note_messages(const kiln__stop *at, uint64_t address, uint64_t count);
void kiln__note_bind(const kiln__stop *at, int fd, uint64_t address, uint64_t size);
/* It accepts a connection or receives a message. */
void kiln__note_receive(const kiln__stop *at, int fd);
