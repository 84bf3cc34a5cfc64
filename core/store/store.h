/* The store: an index over immutable folders of outputs. Under the cache folder:
 *
 *   v1/index                 LMDB (index.h)
 *   v1/roster                which keys are likely to be in it (presence.h)
 *   v1/objects/KEY-VARIANT/  one entry's outputs (entry.h); the mtime is its last use
 *   v1/live/NAME, NAME.d/    one process's holds, and its scratch folder (liveness.h)
 *   v1/slots, v1/far-slots   compile slots and claims (runner/slots.h)
 *   v1/logs/                 what is added to, and kept small by its writers (log.h)
 *   v1/boot                  a link that names the boot in which the index was last used
 *
 * Any of it may be damaged or deleted at any time; that costs a miss. One thread at a time may use
 * a kiln__store. A forked child may go on using its parent's. */
#pragma once

#include "base/files.h"
#include "base/hash.h"
#include "store/index.h"
#include "store/liveness.h"
#include "store/presence.h"

typedef struct {
  kiln__path root;   /* the v1 folder, with no links in it */
  kiln__path helper; /* the program that repairs the index; "" in that program itself */
  char boot[37];     /* names this boot of the machine; "" if that is hidden */
  mode_t mode;       /* of its folders: as open to others as the cache folder is */
  bool writable;
  unsigned repairs; /* how much damage this process has met */
  kiln__presence presence;
  kiln__index index;
  kiln__liveness liveness;
} kiln__store;

/* Opens the store in `folder`, making it if need be. A store that cannot be written is opened for
 * reading. Fails with EPERM where strangers could write to it, and with ENOTEMPTY where files that
 * are not kiln's are in the way (layout.h). */
bool kiln__store_open(kiln__store *store, const char *folder, const char *helper);
/* The cache folder that it is in. */
char *kiln__store_folder(const kiln__store *store, kiln__path folder);
void kiln__store_close(kiln__store *store);
/* Clears up after dead processes, and has the index repaired if one died while using it. */
void kiln__store_recover(kiln__store *store);
/* Does only the clearing up. */
void kiln__store_sweep(kiln__store *store);
/* Has the helper copy what is sound in the index to a new one. */
void kiln__store_repair(kiln__store *store);

/* Bracket a short transaction on store->index. When `begin` fails there is nothing to end. */
bool kiln__begin(kiln__store *store, kiln__access access);
bool kiln__end(kiln__store *store);

/* Each of these is a transaction of its own. `fetch` appends the value. */
bool kiln__store_get(kiln__store *store, kiln__table table, kiln__digest key, kiln__buffer *value);
bool kiln__store_put(kiln__store *store, kiln__table table, kiln__digest key, kiln__bytes value);

/* Spares a key's entries from eviction, and returns a handle for kiln__unpin. A key must be pinned
 * before it is looked up, or its entry could be evicted in between. */
size_t kiln__pin(kiln__store *store, kiln__digest key);
void kiln__unpin(kiln__store *store, size_t pin);

/* Makes this process's scratch folder, which goes when the process does. */
bool kiln__scratch(kiln__store *store, kiln__path folder);

/* These give what they make the store's permissions, whatever the umask. */
bool kiln__store_mkdir(const kiln__store *store, const char *path);
int kiln__store_create(const kiln__store *store, const char *path);
