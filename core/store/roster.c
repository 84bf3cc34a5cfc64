#include "store/roster.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

enum { KEYS = 1 << 19, RECEIPTS = 1 << 17 };
enum { KEYS_SIZE = KEYS * sizeof(uint16_t), FILE_SIZE = KEYS_SIZE + RECEIPTS * sizeof(uint64_t) };

typedef struct {
  uint64_t place;
  size_t size;
  uint64_t value; /* never 0, which is what an empty slot holds; its low bytes come first */
} slot;

static slot slot_of_key(kiln__digest key) {
  uint64_t bits;
  memcpy(&bits, &key, sizeof bits);
  return (slot){bits % KEYS * sizeof(uint16_t), sizeof(uint16_t), bits >> 48 | 1};
}

static slot slot_of_receipt(uint64_t receipt) {
  return (slot){KEYS_SIZE + (receipt >> 32) % RECEIPTS * sizeof receipt, sizeof receipt, receipt};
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

static bool is_filled(const kiln__store *store, slot wanted) {
  uint64_t found = 0;
  return pread(store->roster, &found, wanted.size, (off_t)wanted.place) > 0 &&
         found == wanted.value;
}

/* To write past the process's limit on a file's size would raise SIGXFSZ. */
static void fill(const kiln__store *store, slot given) {
  struct rlimit size;
  if (getrlimit(RLIMIT_FSIZE, &size) == 0 && size.rlim_cur >= FILE_SIZE)
    (void)!pwrite(store->roster, &given.value, given.size, (off_t)given.place);
}

bool kiln__roster_has(const kiln__store *store, kiln__digest key) {
  return is_filled(store, slot_of_key(key));
}

void kiln__roster_add(const kiln__store *store, kiln__digest key) {
  fill(store, slot_of_key(key));
}

void kiln__roster_remove(const kiln__store *store, kiln__digest key) {
  slot listed = slot_of_key(key);
  if (is_filled(store, listed)) fill(store, (slot){listed.place, listed.size, 0});
}

bool kiln__has_receipt(const kiln__store *store, uint64_t receipt) {
  return is_filled(store, slot_of_receipt(receipt));
}

void kiln__add_receipt(const kiln__store *store, uint64_t receipt) {
  fill(store, slot_of_receipt(receipt));
}
