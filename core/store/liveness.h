/* Each process that can write to a store keeps a locked file in live/. The lock says that it is
 * alive, across PID namespaces too. The file's first 16 bytes say whether it is inside LMDB, so
 * that a crash there is noticed; the rest are the keys it holds, which eviction spares. */
#pragma once

#include "base/files.h"
#include "base/hash.h"
#include "base/map.h"

struct kiln__store;

typedef struct {
  pid_t owner; /* 0 when there is no file */
  int fd;
  dev_t device;
  ino_t inode;
  size_t written; /* the file has `keys` up to here; the rest were put off, or met a full disk */
  kiln__hex name;
  kiln__buffer keys;   /* what the file holds after the mark; zeros where a hold has ended */
  kiln__buffer vacant; /* the places of those zeros, as size_t */
} kiln__liveness;

bool kiln__liveness_enter(struct kiln__store *store);
void kiln__liveness_leave(struct kiln__store *store);
/* Brings the file up to date. False if it has been deleted or moved. */
bool kiln__liveness_check(struct kiln__store *store);
void kiln__liveness_mark(struct kiln__store *store, bool inside_index);
/* Removes what dead processes left, after repairing the index if one died inside it. */
void kiln__liveness_sweep(struct kiln__store *store);
/* Where this process's scratch folder belongs. */
char *kiln__liveness_folder(const struct kiln__store *store, kiln__path folder);

/* Spares a key's entries from eviction. Hold a key before looking it up. */
size_t kiln__pin(struct kiln__store *store, kiln__digest key);
/* The same, from the next transaction or check on, so that a batch's holds take one write. */
size_t kiln__pin_soon(struct kiln__store *store, kiln__digest key);
void kiln__unpin(struct kiln__store *store, size_t hold);
/* Adds the keys that live processes hold to a map. */
bool kiln__pinned_keys(const struct kiln__store *store, kiln__map *keys);
