#include "store/roster.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

enum { SLOTS = 1 << 19 };

static const uint64_t IGNORED = (UINT64_C(1) << 48) - 1;

typedef struct {
  off_t place;
  uint64_t value; /* never 0, which is what an empty slot holds */
} slot;

static slot slot_of(kiln__digest key) {
  uint64_t bits;
  memcpy(&bits, &key, sizeof bits);
  return (slot){(off_t)(bits % SLOTS * sizeof bits), (bits & ~IGNORED) | (IGNORED + 1)};
}

void kiln__roster_open(kiln__store *store) {
  kiln__path path;
  kiln__join(path, store->root, "roster");
  kiln__roster_close(store);
  store->roster = store->writable ? kiln__store_create(store, path)
                                  : kiln__lift(open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK));
}

void kiln__roster_close(kiln__store *store) {
  if (store->roster > STDERR_FILENO) close(store->roster);
  store->roster = -1;
}

bool kiln__roster_has(const kiln__store *store, kiln__digest key) {
  slot wanted = slot_of(key);
  uint64_t found;
  if (pread(store->roster, &found, sizeof found, wanted.place) != sizeof found) return false;
  return (found & ~IGNORED) == wanted.value;
}

/* To write past the process's limit on a file's size would raise SIGXFSZ. */
static void write_slot(const kiln__store *store, slot given) {
  struct rlimit size;
  if (getrlimit(RLIMIT_FSIZE, &size) == 0 && size.rlim_cur >= SLOTS * sizeof given.value)
    (void)!pwrite(store->roster, &given.value, sizeof given.value, given.place);
}

void kiln__roster_add(const kiln__store *store, kiln__digest key) {
  write_slot(store, slot_of(key));
}

void kiln__roster_remove(const kiln__store *store, kiln__digest key) {
  if (kiln__roster_has(store, key)) write_slot(store, (slot){slot_of(key).place, 0});
}
