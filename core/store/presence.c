/* Slots are read and written with single system calls, which need no lock between processes. */
#include "store/presence.h"

#include "base/files.h"

#include <unistd.h>

enum { SLOTS = 1 << 19 };

static const uint64_t IGNORED_BITS = (UINT64_C(1) << 48) - 1;

typedef struct {
  off_t offset;
  uint64_t value;
} slot;

static slot slot_of(kiln__digest key) {
  uint64_t bits;
  memcpy(&bits, &key, sizeof bits);
  uint64_t not_empty = IGNORED_BITS + 1; /* This bit is always set, so that no value is 0. */
  return (slot){(off_t)(bits % SLOTS * sizeof bits), (bits & ~IGNORED_BITS) | not_empty};
}

void kiln__presence_set_file(kiln__presence *filter, int fd) {
  if (filter->fd > STDERR_FILENO) close(filter->fd);
  filter->fd = fd;
}

bool kiln__presence_has(const kiln__presence *filter, kiln__digest key) {
  slot wanted = slot_of(key);
  uint64_t found;
  if (pread(filter->fd, &found, sizeof found, wanted.offset) != sizeof found) return false;
  return (found & ~IGNORED_BITS) == wanted.value;
}

static void write_slot(const kiln__presence *filter, slot given) {
  if (kiln__is_size_allowed(SLOTS * sizeof given.value))
    (void)!pwrite(filter->fd, &given.value, sizeof given.value, given.offset);
}

void kiln__presence_add(const kiln__presence *filter, kiln__digest key) {
  write_slot(filter, slot_of(key));
}

void kiln__presence_remove(const kiln__presence *filter, kiln__digest key) {
  if (kiln__presence_has(filter, key)) write_slot(filter, (slot){slot_of(key).offset, 0});
}

void kiln__presence_clear(const kiln__presence *filter) {
  (void)!ftruncate(filter->fd, 0);
}
