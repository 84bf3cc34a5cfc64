/* Many processes share a store, and together they must neither overload the machine nor build one
 * key twice. So a job needs a compile slot, and the build lock on its key. Both are locks on byte
 * ranges of the file v1/slots, which the kernel releases when their holder dies. Nothing blocks.
 *
 *   what         first byte             length
 *   slot N       N, counted from 1      1
 *   build lock   derived from the key   the number of its holder's slot
 *   reservation  RESERVATION            how many slots, from the first, its holder may use
 *
 * The length carries a number because F_OFD_GETLK reports a lock's range, but not its owner.
 *
 * The file's content is an array of 8-byte heartbeats. The holder of slot N keeps changing item N,
 * and the holder of the reservation item 0. A holder whose heartbeat has ceased has been stopped,
 * as by Ctrl-Z, and the others ignore its locks.
 *
 * The holder of the reservation gets the next free slot, so that one busy process cannot keep all
 * the slots. Other releases of kiln may share the file, so its layout must not change. */
#pragma once

#include "store/store.h"

enum {
  KILN__SLOTS_MAX = 4095,
  /* A job that runs alone locks this many slots, and counts as the holder of slot 1. The rest are
   * left free for others to use if that job is stopped. */
  KILN__ALL_SLOTS = 1024,
  KILN__EXCLUSIVE = 0, /* the width that asks for all the slots */
};

/* A slot and a build lock, which are held until every copy of `fd` is closed. `fd` is -1 if the
 * file could not be opened, and the job then runs without them. */
typedef struct {
  int fd;
  unsigned slot;
} kiln__slot_lease;

typedef enum { KILN__GRANTED, KILN__NO_SLOT, KILN__KEY_LOCKED } kiln__grant;

/* One runner's view of the slots. Initialise it as {.store = store}. */
typedef struct {
  kiln__store *store;
  bool is_remote; /* The slots are those of v1/far-slots, for jobs that other machines run. */
  bool has_reservation;
  int reservation_fd;
  double served_at; /* when this runner's last reservation got it a slot */
  struct {
    uint64_t value;
    double since; /* when this runner first saw the value */
  } heartbeats[KILN__SLOTS_MAX + 1];
} kiln__slots;

/* Takes one of the first `width` slots and the build lock on `key`, or neither. If no slot is free,
 * it tries to reserve the next one. */
kiln__grant kiln__lease_slot(kiln__slots *slots, unsigned width, kiln__digest key,
                             kiln__slot_lease *lease);
/* Adds the build lock on another key to a lease. Returns false if a live job has that lock. */
bool kiln__lock_key(kiln__slots *slots, kiln__slot_lease lease, kiln__digest key);
/* Call this when no longer waiting for a slot. */
void kiln__drop_reservation(kiln__slots *slots);
/* The holder of a lease calls this several times a second. */
void kiln__heartbeat(kiln__slot_lease lease);
