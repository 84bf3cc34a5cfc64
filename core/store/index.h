/* The index: LMDB without its own locking, which fails across PID namespaces, forks and second
 * opens. Each transaction takes flock on the store's folder instead, for a bounded time.
 *
 * A reader that is kept waiting goes ahead without the lock, since LMDB leaves the last committed
 * pages alone for the length of one write transaction. It sets a read lock on the folder with
 * fcntl, and no further write transaction begins while there is one.
 *
 * A record's key is a table's letter and up to 32 bytes. Its value ends in a 64-bit checksum of
 * both; a record that fails it is absent. */
#pragma once

#include "store/liveness.h"

#include <lmdb.h>
#include <sys/types.h>

enum { KILN__KEY_MAX = 32 };

typedef enum { KILN__READ, KILN__WRITE } kiln__access;

typedef enum {
  KILN__DIGESTS = 'd',    /* hash of a device and a path -> stamps, digests (digests.h) */
  KILN__ENTRIES = 'e',    /* key, variant -> entry (entry.h) */
  KILN__MANIFESTS = 'f',  /* id -> set of inputs (deps/manifest.h) */
  KILN__TIMELINE = 'l',   /* backend and name, time, key -> nothing (timeline.h) */
  KILN__NEEDS = 'n',      /* id of a set of inputs -> when an entry last needed it (garbage.h) */
  KILN__TOMBSTONES = 'r', /* key, variant -> entry that is only waiting to be evicted */
  KILN__SUMMARIES = 's',  /* key -> what the host wants remembered of its plan */
  KILN__TOTALS = 't',     /* -> kiln__totals (totals.h) */
  KILN__BLOBS = 'v',      /* hash of a name -> what a script stored */
} kiln__table;

/* Says where an index is, and how this process may use it. */
typedef struct {
  const char *root; /* the store's v1 folder */
  mode_t mode;      /* the store's permissions, for a new index */
  bool writable;
  kiln__liveness *liveness; /* where to record that this process is inside LMDB, or NULL */
} kiln__index_config;

typedef struct {
  kiln__index_config config; /* as given for the current transaction */
  MDB_env *env;
  MDB_txn *txn;
  MDB_dbi dbi;
  pid_t owner; /* the process that opened `env` */
  ino_t inode;
  size_t map_size;
  int lock;
  kiln__access access;
  int error;            /* the transaction's first failure */
  bool damaged;         /* the last transaction met damage */
  double hurried_until; /* after one wait for the lock in vain, the next are short */
  bool was_blocked;     /* the last reader went ahead without the lock */
} kiln__index;

/* Use kiln__begin and kiln__end, which add repair to these. */
bool kiln__index_begin(kiln__index *index, kiln__index_config config, kiln__access access);
bool kiln__index_end(kiln__index *index);
void kiln__index_close(kiln__index *index);
/* Whether there is an index that is empty or whose first record is sound. It writes nothing. */
bool kiln__is_kiln_index(const char *root);

/* A value lasts until the transaction's next change. */
bool kiln__get(kiln__index *index, kiln__table table, kiln__bytes key, kiln__bytes *value);
void kiln__put(kiln__index *index, kiln__table table, kiln__bytes key, kiln__bytes value);
void kiln__drop(kiln__index *index, kiln__table table, kiln__bytes key);

/* Visits a table's records whose keys begin with `prefix`; the visitor returns false to drop one,
 * and makes no other change. */
typedef bool kiln__record_visitor(void *context, kiln__bytes key, kiln__bytes value);
void kiln__scan(kiln__index *index, kiln__table table, kiln__bytes prefix,
                kiln__record_visitor *visit, void *context);

/* Up to `limit` records, from the key `first` on, whose keys begin with its first `common` bytes.
 */
typedef struct {
  kiln__bytes first;
  size_t common, limit;
} kiln__range;

/* The same for a range. Returns how many records it met. */
size_t kiln__scan_range(kiln__index *index, kiln__table table, kiln__range range,
                        kiln__record_visitor *visit, void *context);

/* What repair.c shares with index.c. A writer's patience starts afresh whenever the index's mtime
 * moves, which shows that those ahead of it are not stopped. */
int kiln__index_lock(const char *root, kiln__access access, double patience);
void kiln__index_unlock(int lock);
int kiln__index_open(const char *path, unsigned flags, size_t map_size, MDB_env **env);
off_t kiln__index_header_size(void);
bool kiln__record_is_sound(MDB_val key, MDB_val value);
