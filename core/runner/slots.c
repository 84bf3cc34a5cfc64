/* Compile slots and build locks, as open file description locks. slots.h has the layout. */
#include "runner/slots.h"

#include "base/clock.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

/* The file's offsets are divided into spans, each long enough for any lock. The first span has the
 * slots, the second the reservation, and each later one a build lock. */
enum { SPAN = KILN__SLOTS_MAX + 1, RESERVATION = SPAN, BUILD_LOCKS = 2 * SPAN, KEY_BITS = 48 };
enum { RESERVATION_HEARTBEAT = 0 };

/* A holder counts as stopped once its heartbeat has not changed for this long. */
static const double STOPPED_SECONDS = 2;
/* A runner that has just been served waits this long before it reserves again. The others poll only
 * now and then, so it would otherwise win the reservation back most of the time. */
static const double COOLDOWN_SECONDS = 0.025;

/* On a file system without locks this succeeds, and the worst result is duplicate work. */
static bool lock(int fd, off_t start, unsigned size) {
  struct flock range = {.l_type = F_WRLCK, .l_start = start, .l_len = size};
  return fcntl(fd, F_OFD_SETLK, &range) == 0 || (errno != EAGAIN && errno != EACCES);
}

/* Returns the lock that another holder has on a byte. Its length is 0 if there is none. */
static struct flock lock_on(int fd, off_t byte) {
  struct flock range = {.l_type = F_WRLCK, .l_start = byte, .l_len = 1};
  bool is_held = fcntl(fd, F_OFD_GETLK, &range) == 0 && range.l_type != F_UNLCK;
  return is_held && range.l_len > 0 && range.l_len < SPAN ? range : (struct flock){0};
}

static unsigned size_locked(int fd, off_t start) {
  return (unsigned)lock_on(fd, start).l_len;
}

/* Returns the first slot of the lock that covers a slot, or 0 if the slot is free. A holder's
 * heartbeat is at that first slot. The two differ only for a job that has locked all the slots. */
static unsigned holder_of(int fd, unsigned slot) {
  return (unsigned)lock_on(fd, slot).l_start;
}

void kiln__heartbeat(kiln__slot_lease lease) {
  int64_t now = kiln__clock(CLOCK_MONOTONIC);
  (void)!pwrite(lease.fd, &now, sizeof now, (off_t)(lease.slot * sizeof now));
}

/* The heartbeat is only tested for change, since its holder may be in another time namespace. */
static bool is_stopped(kiln__slots *slots, int fd, unsigned slot) {
  uint64_t value = 0;
  (void)!pread(fd, &value, sizeof value, (off_t)(slot * sizeof value));
  if (value != slots->heartbeats[slot].value || slots->heartbeats[slot].since == 0) {
    slots->heartbeats[slot].value = value;
    slots->heartbeats[slot].since = kiln__now();
  }
  return kiln__now() - slots->heartbeats[slot].since > STOPPED_SECONDS;
}

/* Returns the offset at which to lock a key, or 0 if a live job has locked it. All runners that
 * ignore a stopped holder move on to the next span, so they still exclude each other. */
static off_t free_build_lock(kiln__slots *slots, int fd, kiln__digest key) {
  uint64_t span = kiln__hash64(&key, sizeof key) >> (64 - KEY_BITS);
  for (off_t start = BUILD_LOCKS + (off_t)span * SPAN;; start += SPAN) {
    unsigned holder = size_locked(fd, start);
    if (!holder) return start;
    if (!is_stopped(slots, fd, holder)) return 0;
  }
}

/* Returns how many slots another live runner has reserved. */
static unsigned count_reserved(kiln__slots *slots, int fd) {
  if (slots->has_reservation) return 0;
  unsigned reserved = size_locked(fd, RESERVATION);
  if (reserved && is_stopped(slots, fd, RESERVATION_HEARTBEAT)) return 0;
  return reserved;
}

/* Locks a free slot among the first `width` that another runner has not reserved, and returns it or
 * 0. A stopped holder's slot does not count, so both ranges grow by one for each. */
static unsigned take_slot(kiln__slots *slots, int fd, unsigned width) {
  unsigned reserved = count_reserved(slots, fd);
  for (unsigned slot = 1; slot <= width && slot <= KILN__SLOTS_MAX; slot++) {
    if (slot > reserved && lock(fd, slot, 1)) return slot;
    unsigned holder = holder_of(fd, slot);
    if (holder && is_stopped(slots, fd, holder)) {
      width++;
      if (reserved) reserved++;
    }
  }
  return 0;
}

/* Returns the first slot that it locked, or 0. If only stopped holders are in the way, the job
 * makes do with one slot. */
static unsigned take_all_slots(kiln__slots *slots, int fd) {
  if (count_reserved(slots, fd)) return 0;
  if (lock(fd, 1, KILN__ALL_SLOTS)) return 1;
  bool has_stopped_holder = false;
  for (unsigned slot = 1; slot <= KILN__ALL_SLOTS; slot++) {
    unsigned holder = holder_of(fd, slot);
    if (!holder) continue;
    if (!is_stopped(slots, fd, holder)) return 0;
    has_stopped_holder = true;
  }
  return has_stopped_holder ? take_slot(slots, fd, 1) : 0;
}

/* Tries to reserve `count` slots, or keeps an earlier reservation alive. It takes over `fd`. */
static void reserve(kiln__slots *slots, int fd, unsigned count) {
  bool may_reserve = !slots->has_reservation && kiln__now() - slots->served_at > COOLDOWN_SECONDS;
  if (may_reserve && lock(fd, RESERVATION, count)) {
    slots->has_reservation = true;
    slots->reservation_fd = fd;
  } else {
    close(fd);
  }
  if (slots->has_reservation)
    kiln__heartbeat((kiln__slot_lease){slots->reservation_fd, RESERVATION_HEARTBEAT});
}

void kiln__drop_reservation(kiln__slots *slots) {
  if (slots->has_reservation) close(slots->reservation_fd);
  slots->has_reservation = false;
}

kiln__grant kiln__lease_slot(kiln__slots *slots, unsigned width, kiln__digest key,
                             kiln__slot_lease *lease) {
  kiln__path path;
  kiln__join(path, slots->store->root, slots->is_remote ? "far-slots" : "slots");
  int fd = kiln__store_create(slots->store, path);
  *lease = (kiln__slot_lease){.fd = fd};
  if (fd < 0) return KILN__GRANTED;
  off_t build_lock = free_build_lock(slots, fd, key);
  if (!build_lock) {
    close(fd);
    return KILN__KEY_LOCKED;
  }
  bool is_exclusive = width == KILN__EXCLUSIVE;
  lease->slot = is_exclusive ? take_all_slots(slots, fd) : take_slot(slots, fd, width);
  if (!lease->slot) {
    reserve(slots, fd, is_exclusive ? KILN__ALL_SLOTS : width);
    return KILN__NO_SLOT;
  }
  kiln__heartbeat(*lease);
  /* The lock's length tells others whose heartbeat to watch. */
  if (!lock(fd, build_lock, lease->slot)) {
    close(fd);
    return KILN__KEY_LOCKED;
  }
  if (slots->has_reservation) slots->served_at = kiln__now();
  kiln__drop_reservation(slots);
  return KILN__GRANTED;
}

bool kiln__lock_key(kiln__slots *slots, kiln__slot_lease lease, kiln__digest key) {
  if (lease.fd < 0) return true;
  off_t build_lock = free_build_lock(slots, lease.fd, key);
  return build_lock && lock(lease.fd, build_lock, lease.slot);
}
