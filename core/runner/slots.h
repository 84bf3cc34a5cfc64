/* The compile slots and the claims on keys that all users of a store share. Both are locks on byte
 * ranges of v1/slots, so they die with their holder.
 *
 *   slot N    byte N; its holder keeps changing the Nth 8 bytes of the file, its pulse
 *   claim     from a place that the key gives, as many bytes as its holder's slot number
 *   the turn  from TURN, as many bytes as the slots its holder waits for; its pulse is the 0th
 *
 * A holder whose pulse has ceased is stopped, and is passed over. Whoever has the turn gets the
 * next free slot, so a busy process cannot keep them all. Nothing here blocks. */
#pragma once

#include "store/store.h"

/* A job that runs alone locks the first KILN__ALL_SLOTS as slot 1. The rest are left so that it too
 * can be passed over. */
enum { KILN__SLOTS_MAX = 4095, KILN__ALL_SLOTS = 1024 };

/* A slot and a claim, held until every copy of `fd` is closed. -1 if the file cannot be had. */
typedef struct {
  int fd;
  unsigned slot;
} kiln__ticket;

typedef enum { KILN__GRANTED, KILN__NO_SLOT, KILN__CLAIMED } kiln__grant;

/* One runner's view. Starts as {.store = store}. */
typedef struct {
  kiln__store *store;
  bool is_far; /* These are the slots of v1/far-slots, for work that other machines do. */
  bool has_turn;
  int turn;
  double served_at; /* when its last turn got it a slot */
  struct {
    uint64_t value;
    double since;
  } pulses[KILN__SLOTS_MAX + 1];
} kiln__slots;

/* Takes one of the first `width` slots and the claim on `key`, or neither. A width of 0 takes all
 * the slots. */
kiln__grant kiln__take_ticket(kiln__slots *slots, unsigned width, kiln__digest key,
                              kiln__ticket *ticket);
/* Call when no longer waiting for a slot. */
void kiln__yield_turn(kiln__slots *slots);
/* A holder calls this several times a second. */
void kiln__pulse(kiln__ticket ticket);
