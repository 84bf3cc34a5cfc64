/* Decides whether the disk is really full, and how much to evict. */
#include "store/room.h"

#include "store/evict.h"

#include <errno.h>
#include <sys/statvfs.h>
#include <unistd.h>

enum { SCARCE_BYTES = 64 << 20, LOW_BYTES = 256 << 20, SCARCE_INODES = 1024 };

/* In each round, the store may keep this share of its own bytes and the free bytes together. */
static const double SHARES[] = {0.75, 0.5, 0};

/* Returns how many more bytes the store could take. An exceeded quota or a lack of inodes leaves
 * none. */
static uint64_t free_bytes(const kiln__store *store, int error) {
  struct statvfs disk;
  if (error == EDQUOT) return 0;
  if (statvfs(store->root, &disk) != 0) return UINT64_MAX;
  return disk.f_files && disk.f_favail < SCARCE_INODES ? 0 : disk.f_bavail * disk.f_frsize;
}

/* The failed write may have been undone since, so a full disk need not look quite full. */
static bool is_short(uint64_t spare, const kiln__totals *totals) {
  return spare < SCARCE_BYTES || spare < totals->bytes;
}

/* Evicts, and returns whether the store shrank. The bound does not depend on how much has been
 * evicted already, so jobs that fail together evict no more than one job would. */
static bool shrink(kiln__store *store, const kiln__totals *before, uint64_t spare, double share) {
  kiln__totals after;
  double bytes = (double)(before->bytes + spare) * share;
  kiln__prune(store, (kiln__bounds){(uint64_t)bytes, UINT64_MAX});
  return kiln__read_totals(store, &after) && after.bytes < before->bytes;
}

static bool evict_more(kiln__store *store, int error, unsigned *round) {
  kiln__totals totals = {0};
  bool is_first = *round == 0;
  kiln__read_totals(store, &totals);
  uint64_t spare = free_bytes(store, error);
  if (!is_short(spare, &totals)) return false;
  kiln__store_sweep(store);
  kiln__presence_clear(&store->presence);
  while (*round < KILN__COUNT(SHARES))
    if (shrink(store, &totals, spare, SHARES[(*round)++])) return true;
  return is_first; /* Another process may have made the room. */
}

bool kiln__make_room(kiln__store *store, int error, unsigned *round) {
  bool is_worth_trying = (error == ENOSPC || error == EDQUOT) && evict_more(store, error, round);
  errno = error;
  return is_worth_trying;
}

bool kiln__make_room_in_case(kiln__store *store) {
  kiln__totals totals = {0};
  uint64_t spare = free_bytes(store, 0);
  if (spare > LOW_BYTES || !kiln__read_totals(store, &totals)) return false;
  return spare < totals.bytes / 4 && shrink(store, &totals, spare, SHARES[1]);
}
