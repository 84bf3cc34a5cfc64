#include "runner/slots.h"

#include "base/clock.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

enum { SPAN = KILN__SLOTS_MAX + 1, TURN = SPAN, CLAIMS = 2 * SPAN, CLAIM_BITS = 48 };

static const double STOPPED_AFTER = 2;
/* Others ask for the turn only now and then, so whoever has just had it would mostly win it back.
 */
static const double COURTESY = 0.025;

/* Where locks do not work this succeeds, and the worst that follows is duplicate work. */
static bool lock(int fd, off_t start, unsigned size) {
  struct flock range = {.l_type = F_WRLCK, .l_start = start, .l_len = size};
  return fcntl(fd, F_OFD_SETLK, &range) == 0 || (errno != EAGAIN && errno != EACCES);
}

/* Another's lock on a byte. Its length is 0 if there is none. */
static struct flock lock_on(int fd, off_t byte) {
  struct flock range = {.l_type = F_WRLCK, .l_start = byte, .l_len = 1};
  bool is_held = fcntl(fd, F_OFD_GETLK, &range) == 0 && range.l_type != F_UNLCK;
  return is_held && range.l_len > 0 && range.l_len < SPAN ? range : (struct flock){0};
}

static unsigned size_locked(int fd, off_t start) {
  return (unsigned)lock_on(fd, start).l_len;
}

/* The slot whose pulse speaks for this one, or 0 if it is free. */
static unsigned holder_of(int fd, unsigned slot) {
  return (unsigned)lock_on(fd, slot).l_start;
}

void kiln__pulse(kiln__ticket ticket) {
  int64_t now = kiln__clock(CLOCK_MONOTONIC);
  (void)!pwrite(ticket.fd, &now, sizeof now, (off_t)(ticket.slot * sizeof now));
}

/* Compares no clock of the holder's, which may be in another time namespace. */
static bool is_stopped(kiln__slots *slots, int fd, unsigned slot) {
  uint64_t value = 0;
  (void)!pread(fd, &value, sizeof value, (off_t)(slot * sizeof value));
  if (value != slots->pulses[slot].value || slots->pulses[slot].since == 0) {
    slots->pulses[slot].value = value;
    slots->pulses[slot].since = kiln__now();
  }
  return kiln__now() - slots->pulses[slot].since > STOPPED_AFTER;
}

/* Where to claim a key, or 0 if a live job has it. Those who pass over a stopped holder meet again
 * at the next place. */
static off_t free_claim(kiln__slots *slots, int fd, kiln__digest key) {
  uint64_t place = kiln__hash64(&key, sizeof key) >> (64 - CLAIM_BITS);
  for (off_t start = CLAIMS + (off_t)place * SPAN;; start += SPAN) {
    unsigned holder = size_locked(fd, start);
    if (!holder) return start;
    if (!is_stopped(slots, fd, holder)) return 0;
  }
}

/* How many slots another is waiting for. */
static unsigned count_reserved(kiln__slots *slots, int fd) {
  unsigned reserved = slots->has_turn ? 0 : size_locked(fd, TURN);
  return reserved && is_stopped(slots, fd, 0) ? 0 : reserved;
}

static unsigned take_slot(kiln__slots *slots, int fd, unsigned width) {
  unsigned reserved = count_reserved(slots, fd);
  for (unsigned slot = 1; slot <= width && slot <= KILN__SLOTS_MAX; slot++) {
    if (slot > reserved && lock(fd, slot, 1)) return slot;
    unsigned holder = holder_of(fd, slot);
    if (holder && is_stopped(slots, fd, holder)) {
      width++;
      reserved += reserved > 0;
    }
  }
  return 0;
}

/* If only stopped holders are in the way, it makes do with one slot. */
static unsigned take_all_slots(kiln__slots *slots, int fd) {
  if (count_reserved(slots, fd)) return 0;
  if (lock(fd, 1, KILN__ALL_SLOTS)) return 1;
  bool is_blocked = false;
  for (unsigned slot = 1; slot <= KILN__ALL_SLOTS; slot++) {
    unsigned holder = holder_of(fd, slot);
    if (holder && !is_stopped(slots, fd, holder)) return 0;
    is_blocked |= holder > 0;
  }
  return is_blocked ? take_slot(slots, fd, 1) : 0;
}

/* Takes over `fd`. */
static void wait_for_turn(kiln__slots *slots, int fd, unsigned width) {
  if (!slots->has_turn && kiln__now() - slots->served_at > COURTESY && lock(fd, TURN, width)) {
    slots->has_turn = true;
    slots->turn = fd;
  } else {
    close(fd);
  }
  if (slots->has_turn) kiln__pulse((kiln__ticket){slots->turn, 0});
}

void kiln__yield_turn(kiln__slots *slots) {
  if (slots->has_turn) close(slots->turn);
  slots->has_turn = false;
}

kiln__grant kiln__take_ticket(kiln__slots *slots, unsigned width, kiln__digest key,
                              kiln__ticket *ticket) {
  kiln__path path;
  kiln__join(path, slots->store->root, slots->is_far ? "far-slots" : "slots");
  int fd = kiln__store_create(slots->store, path);
  *ticket = (kiln__ticket){fd, 0};
  if (fd < 0) return KILN__GRANTED;
  off_t claim = free_claim(slots, fd, key);
  if (claim) ticket->slot = width ? take_slot(slots, fd, width) : take_all_slots(slots, fd);
  if (claim && !ticket->slot) {
    wait_for_turn(slots, fd, width ? width : KILN__ALL_SLOTS);
    return KILN__NO_SLOT;
  }
  if (claim) kiln__pulse(*ticket);
  if (claim && lock(fd, claim, ticket->slot)) {
    if (slots->has_turn) slots->served_at = kiln__now();
    kiln__yield_turn(slots);
    return KILN__GRANTED;
  }
  close(fd);
  return KILN__CLAIMED;
}
