/* The index is the store's database: one LMDB file, divided into tables.
 *
 *   key   = table letter (kiln__table), then up to 32 bytes
 *   value = payload, then a checksum of 8 bytes in the machine's order
 *
 * The checksum is kiln__hash64 of the key, XOR kiln__hash64 of the payload. It is needed because
 * the index is never synced to disk, and LMDB has no checksums of its own. A record that fails its
 * checksum counts as absent, and the index is then repaired.
 *
 * LMDB's own locking is turned off, because it fails across PID namespaces, after a fork, and when
 * one process opens a file twice. Each transaction instead takes flock on the store's folder, and
 * waits for that lock only for a bounded time.
 *
 * A reader that times out goes ahead without the flock, so that a stopped writer cannot block cache
 * hits. This is safe because LMDB leaves the last committed pages alone for the length of one write
 * transaction. Such an unlocked reader sets an fcntl read lock on the folder, and no further write
 * transaction begins until that lock is gone. */
#pragma once

#include "store/liveness.h"

#include <lmdb.h>
#include <sys/types.h>

enum { KILN__KEY_MAX = 32 };

typedef enum { KILN__READ, KILN__WRITE } kiln__access;

/* The tables, each with its key and payload. The letters are stored, and so must not change. */
typedef enum {
  KILN__DIGESTS = 'd',    /* hash of a device and a path -> stat hashes, digests (digests.h) */
  KILN__ENTRIES = 'e',    /* cache key, variant -> entry (entry.h) */
  KILN__MANIFESTS = 'f',  /* manifest id -> manifest (deps/manifest.h) */
  KILN__TIMELINE = 'l',   /* backend and name, time, cache key -> nothing (timeline.h) */
  KILN__NEEDS = 'n',      /* manifest id -> when an entry last needed it (garbage.h) */
  KILN__TOMBSTONES = 'r', /* cache key, variant -> entry that is not served, and awaits eviction */
  KILN__SUMMARIES = 's',  /* cache key -> summary of its plan, for `kiln explain` */
  KILN__TOTALS = 't',     /* nothing -> kiln__totals (totals.h) */
  KILN__BLOBS = 'v',      /* hash of a name -> what a script stored under that name */
} kiln__table;

/* Says where an index is, and how this process may use it. */
typedef struct {
  const char *root; /* the store's v1 folder */
  mode_t mode;      /* the store's permissions, for a new index */
  bool writable;
  kiln__liveness *liveness; /* where to record that this process is inside LMDB, or NULL */
} kiln__index_config;

/* An open index, and its current transaction. The structure starts as {0}. */
typedef struct {
  kiln__index_config config; /* as given for the current transaction */
  MDB_env *env;
  MDB_txn *txn;
  MDB_dbi dbi;
  pid_t owner; /* the process that opened `env` */
  ino_t inode; /* the inode that `env` maps; a repair replaces the file */
  size_t map_size;
  int lock; /* a descriptor of the store's folder, which holds the lock */
  kiln__access access;
  int error;                /* the transaction's first failure */
  bool damaged;             /* The last transaction met damage. */
  double short_waits_until; /* After a lock timeout, waits are short until this time. */
  bool was_blocked;         /* The last reader went ahead without the flock. */
} kiln__index;

/* These begin and end a transaction. Other code uses kiln__begin and kiln__end (store.h), which
 * also repair a damaged index. */
bool kiln__index_begin(kiln__index *index, kiln__index_config config, kiln__access access);
bool kiln__index_end(kiln__index *index);
void kiln__index_close(kiln__index *index);
/* Whether `root` has an index that is empty or whose first record passes its checksum. This writes
 * nothing. */
bool kiln__is_kiln_index(const char *root);

/* These work within a transaction, and kiln__index_end reports their errors. A value that kiln__get
 * gives is valid until the transaction's next change. */
bool kiln__get(kiln__index *index, kiln__table table, kiln__bytes key, kiln__bytes *value);
void kiln__put(kiln__index *index, kiln__table table, kiln__bytes key, kiln__bytes value);
void kiln__drop(kiln__index *index, kiln__table table, kiln__bytes key);

/* A visitor returns false to delete the record. It must make no other change to the index. */
typedef bool kiln__record_visitor(void *context, kiln__bytes key, kiln__bytes value);
/* Visits, in key order, the records of a table whose keys begin with `prefix`. */
void kiln__scan(kiln__index *index, kiln__table table, kiln__bytes prefix,
                kiln__record_visitor *visit, void *context);

/* A range has up to `limit` records, starting at the key `first`. It ends at the first key that
 * does not begin with the first `common` bytes of `first`. */
typedef struct {
  kiln__bytes first;
  size_t common, limit;
} kiln__range;

/* Visits the records in a range, and returns how many there were. */
size_t kiln__scan_range(kiln__index *index, kiln__table table, kiln__range range,
                        kiln__record_visitor *visit, void *context);

/* The rest serve repair.c and log.c.
 *
 * This locks a folder, and returns the lock's descriptor or -1. It waits up to `timeout` seconds. A
 * writer's wait starts again whenever the index's mtime moves, which shows that the holder is not
 * stopped. */
int kiln__index_lock(const char *root, kiln__access access, double timeout);
void kiln__index_unlock(int lock);
/* Opens an LMDB file with kiln's flags. Returns 0 or an LMDB error code. */
int kiln__index_open(const char *path, unsigned flags, size_t map_size, MDB_env **env);
/* Returns the size of LMDB's two meta pages, which is the least that an index can have. */
off_t kiln__index_header_size(void);
/* Whether a raw record has a possible size and passes its checksum. */
bool kiln__record_is_sound(MDB_val key, MDB_val value);
