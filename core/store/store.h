/* The store is the cache on disk, shared by any number of processes with no server. It is an index
 * over immutable folders of outputs. Under the cache folder:
 *
 *   v1/index                 the database of entries, manifests and digests (index.h)
 *   v1/roster                which keys are likely to be in the index (presence.h)
 *   v1/objects/KEY-VARIANT/  one entry's outputs (entry.h); the folder's mtime is its last use
 *   v1/live/NAME, NAME.d/    one process's pins, and its scratch folder (liveness.h)
 *   v1/slots, v1/far-slots   compile slots and build locks (runner/slots.h)
 *   v1/tool-locks            locks on the entries that are tools' own caches (tool_cache.h)
 *   v1/writers               who is writing side outputs in place (deps/side_uses.h)
 *   v1/logs/                 logs, which eviction leaves alone (log.h)
 *   v1/counters/             hits, misses and the like, over all processes (counters.h)
 *   v1/uploads-REMOTE/       entries that are yet to be uploaded (lua/kiln/remote/uploads.lua)
 *   v1/repeats/              scripts that repeat failures (lua/kiln/engine/repeats.lua)
 *   v1/boot                  a symbolic link to "boot-ID": the boot that last used the index
 *
 * Any of these may be damaged or deleted at any time, which costs only a cache miss. This file ties
 * the index to the liveness file, recreates a store that was deleted, and has a damaged index
 * repaired.
 *
 * One thread at a time may use a kiln__store. A forked child may go on using its parent's. */
#pragma once

#include "base/files.h"
#include "base/hash.h"
#include "store/index.h"
#include "store/liveness.h"
#include "store/presence.h"

typedef struct {
  kiln__path root;   /* the v1 folder, with no links in it */
  kiln__path helper; /* the program that repairs the index, or "" in that program itself */
  char boot[37];     /* the kernel's boot id, or "" if that is hidden */
  mode_t mode;       /* the mode of its folders, which follows that of the cache folder */
  bool writable;
  bool is_reopened;       /* It was opened by kiln__store_reopen, and has not written yet. */
  unsigned repairs;       /* how many times this process has met damage */
  size_t entries_per_key; /* what a key may have when this process adds one, or 0 for the usual */
  kiln__presence presence;
  kiln__index index;
  kiln__liveness liveness;
} kiln__store;

/* Opens the store in the cache folder `folder`, creating it if need be. A store that cannot be
 * written is opened for reading. Fails with EPERM if untrusted users could write to it (trust.h),
 * and with ENOTEMPTY if files that are not kiln's are in the way (layout.h). */
bool kiln__store_open(kiln__store *store, const char *folder, const char *helper);
/* Opens a store that has been opened and recovered since the machine started, for a process that
 * may only read the index. It has no liveness file until it writes, and it never repairs. The
 * structure must start as zeros. */
bool kiln__store_reopen(kiln__store *store, const char *folder);
/* Gives the path of the cache folder. */
char *kiln__store_folder(const kiln__store *store, kiln__path folder);
void kiln__store_close(kiln__store *store);
/* Has the index repaired if the machine has restarted since its last use, and then sweeps. */
void kiln__store_recover(kiln__store *store);
/* Deletes what dead processes left, and has the index repaired if one died while using it. */
void kiln__store_sweep(kiln__store *store);
/* Runs the helper program to rebuild the index (repair.h), and waits for it. */
void kiln__store_repair(kiln__store *store);

/* These begin and end a transaction on store->index, which must be short. If kiln__begin fails
 * there is nothing to end. kiln__end returns whether the whole transaction succeeded. */
bool kiln__begin(kiln__store *store, kiln__access access);
bool kiln__end(kiln__store *store);

/* Each of these is a transaction of its own. kiln__store_get appends to `value`. */
bool kiln__store_get(kiln__store *store, kiln__table table, kiln__digest key, kiln__buffer *value);
bool kiln__store_put(kiln__store *store, kiln__table table, kiln__digest key, kiln__bytes value);

/* Spares a key's entries from eviction, and returns a handle for kiln__unpin. A key must be pinned
 * before it is looked up, or its entry could be evicted in between. */
size_t kiln__pin(kiln__store *store, kiln__digest key);
void kiln__unpin(kiln__store *store, size_t pin);

/* Creates this process's scratch folder, and gives its path. The folder is deleted when the store
 * is closed, or after the process has died. */
bool kiln__scratch(kiln__store *store, kiln__path folder);

/* These create a folder, and open or create a file, with the store's permissions whatever the
 * umask. */
bool kiln__store_mkdir(const kiln__store *store, const char *path);
int kiln__store_create(const kiln__store *store, const char *path);
