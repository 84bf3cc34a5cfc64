/* The index: LMDB without its own locking, which fails across PID namespaces, forks and second
 * opens. Each transaction takes flock on the store's folder instead, for a bounded time.
 *
 * A record's key is a table's letter and up to 32 bytes. Its value ends in a 64-bit checksum of
 * both; a record that fails it is absent. */
#pragma once

#include "base/buffer.h"

#include <lmdb.h>
#include <sys/types.h>

struct kiln__store;

typedef enum { KILN__READ, KILN__WRITE } kiln__access;

typedef enum {
  KILN__DIGESTS = 'd',   /* hash of a path -> stamp, digest (memo.h) */
  KILN__ENTRIES = 'e',   /* key, variant -> entry (entry.h) */
  KILN__FACTS = 'f',     /* id -> set of inputs (inputs/facts.h) */
  KILN__RETIRED = 'r',   /* key, variant -> entry that is only waiting to be evicted */
  KILN__SUMMARIES = 's', /* key -> what the host wants remembered of its plan */
  KILN__TOTALS = 't',    /* -> kiln__totals (evict.h) */
  KILN__VALUES = 'v',    /* hash of a name -> what a script stored */
} kiln__table;

typedef struct {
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
  double hurried_until; /* after one long wait for the lock, the next are short */
} kiln__index;

/* Use kiln__begin and kiln__end, which add repair to these. */
bool kiln__index_begin(struct kiln__store *store, kiln__access access);
bool kiln__index_end(struct kiln__store *store);
void kiln__index_close(kiln__index *index);

/* A value lasts until the transaction's next change. */
bool kiln__get(kiln__index *index, kiln__table table, kiln__bytes key, kiln__bytes *value);
void kiln__put(kiln__index *index, kiln__table table, kiln__bytes key, kiln__bytes value);
void kiln__drop(kiln__index *index, kiln__table table, kiln__bytes key);

/* Visits a table's records whose keys begin with `prefix`; the visitor returns false to drop one,
 * and makes no other change. */
typedef bool kiln__record_visitor(void *context, kiln__bytes key, kiln__bytes value);
void kiln__scan(kiln__index *index, kiln__table table, kiln__bytes prefix,
                kiln__record_visitor *visit, void *context);

/* What repair.c shares with index.c. */
int kiln__index_lock(const char *root, kiln__access access, double patience);
void kiln__index_unlock(int lock);
int kiln__index_open(const char *path, unsigned flags, size_t map_size, MDB_env **env);
off_t kiln__index_header_size(void);
bool kiln__record_is_sound(MDB_val key, MDB_val value);
