/* A job process handles cache misses, one at a time. It looks each job up once more, builds it,
 * publishes the result in the store, and replies (messages.h). Jobs that run at once have a process
 * each, because that process is the steps' tracer and holds their slot: however it ends, the kernel
 * ends the steps and frees the slot. It stays for the next job only because starting a process and
 * opening the store would cost more than all the rest of a miss.
 *
 * A job process may instead be given a group. The message then has a text for each member's job. It
 * runs their shared unit once, and builds each member from the unit's outputs. The reply has a text
 * for each member in the same order, with the member's reply, or empty if the member is to be built
 * alone. A group never reports a failure, because only a plan's own steps define one.
 *
 * Both ends of its socket are the same program, so the headers are plain structures:
 *
 *   from the runner = (kiln__assignment message)...   the header is a packet (packets.h)
 *   to the runner   = (kiln__result note | kiln__result reply)...
 */
#pragma once

#include "runner/messages.h"

/* The job process inherits its socket as this descriptor. */
enum { KILN__JOB_SOCKET = 3 };

/* The descriptors that may come with an assignment, in this order. */
enum {
  KILN__SLOT_LEASE_FD,
  KILN__SUPERVISOR_FD,          /* the channel for the plan's worker */
  KILN__SHORTCUT_SUPERVISOR_FD, /* the channel for the shortcut's worker */
  KILN__ASSIGNED_FDS,
};

typedef struct {
  uint64_t size; /* of the message that follows */
  uint32_t slot; /* the number of the leased slot, or 0 for none */
  kiln__tracing tracing;
  uint32_t sent_fds; /* Bit N is set if descriptor N of the list above was sent. */
  uint32_t is_group;
} kiln__assignment;

typedef struct {
  uint64_t size;    /* of the reply or note that follows */
  uint32_t is_note; /* The job goes on. */
  uint32_t is_last; /* The process takes no more jobs, and is about to exit. */
} kiln__result;

/* Handles jobs until the socket closes or SIGTERM arrives, and returns the exit status. `folder` is
 * the cache folder, and `helper` is the path of kiln-runner. */
int kiln__job_main(const char *folder, const char *helper);
