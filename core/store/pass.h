/* A pass is long work on the index, done as a series of short write transactions between which
 * others get their turn. Work on a small index fits in one transaction. */
#pragma once

#include "store/store.h"

/* Starts as {.store = store}. */
typedef struct {
  kiln__store *store;
  bool is_open; /* A transaction is under way. */
  bool failed;  /* The pass has not seen all that it looked for, so it must remove nothing more. */
  bool unwritten; /* A transaction's changes were lost, as on a full disk. */
  double held;    /* for how many seconds the last transaction lasted */
  double began;
} kiln__pass;

/* Begins a transaction unless one is under way. Returns false once the pass has failed. */
bool kiln__pass_resume(kiln__pass *pass);
/* Ends the transaction, if any. Returns whether its changes were written. */
bool kiln__pass_pause(kiln__pass *pass);
/* Does what kiln__scan does, to a whole table. It leaves a transaction under way. */
void kiln__pass_scan(kiln__pass *pass, kiln__table table, kiln__record_visitor *visit,
                     void *context);
