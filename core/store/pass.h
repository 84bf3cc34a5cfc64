/* A pass is a long piece of work on the index, such as eviction. It runs as a series of short write
 * transactions with pauses between them, so that other processes never wait long for the lock. On a
 * small index the whole pass fits in one transaction. */
#pragma once

#include "store/store.h"

/* A pass starts as {.store = store}. */
typedef struct {
  kiln__store *store;
  bool is_open;    /* A transaction is under way. */
  bool failed;     /* The pass has missed some records, so it must remove nothing more. */
  bool unwritten;  /* A transaction's changes were lost, as on a full disk. */
  double duration; /* how long the last transaction lasted, in seconds */
  double began;    /* when the current transaction began */
} kiln__pass;

/* Begins a transaction unless one is under way. Returns false once the pass has failed. */
bool kiln__pass_resume(kiln__pass *pass);
/* Ends the transaction, if there is one. Returns whether its changes were written. */
bool kiln__pass_pause(kiln__pass *pass);
/* Visits every record of a table as kiln__scan does, in as many transactions as it takes. The last
 * transaction is left open. */
void kiln__pass_scan(kiln__pass *pass, kiln__table table, kiln__record_visitor *visit,
                     void *context);
