/* One run of a recipe in a scratch folder: stage its files, run its steps, gather its outputs. */
#pragma once

#include "runner/messages.h"
#include "runner/watchdog.h"

/* Starts with the first five fields set, and `first` if the recipe builds on it. */
typedef struct {
  kiln__store *store;
  const kiln__job *job;
  kiln__minder *minder;
  int keeper_line;
  bool traced;
  const kiln__entry *first;

  kiln__reader worker;
  kiln__status status;
  bool untraceable;     /* It could not be watched, and was abandoned. */
  bool resists_tracing; /* That was its own doing, and other jobs can be. */
  bool declares;        /* Its plan names some inputs, or a step has a depfile. */
  bool lost_files;      /* It failed, and some of what was staged has gone. */
  int shortage;         /* the error with which the machine failed it, such as ENOSPC; or 0 */
  uint64_t step, memory;
  kiln__path reason;
  kiln__buffer log;
  kiln__recorder recorder;
  kiln__buffer manifest; /* those that a keeper recorded, and in the end all */
  kiln__path folder, work;
  kiln__path kept;      /* a folder of the outputs; of a failure, the staged files */
  kiln__buffer outputs; /* [name, digest] of each */
} kiln__attempt;

void kiln__attempt_run(kiln__attempt *attempt, kiln__recipe recipe);
/* Records the first failure. Always returns false. */
bool kiln__attempt_fail(kiln__attempt *attempt, kiln__status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* Records that time ran out for `subject`, such as a step's program. Always returns false. */
bool kiln__attempt_time_out(kiln__attempt *attempt, const char *subject);
/* Whether its scratch folder has been taken away, as when the cache is deleted. */
bool kiln__attempt_is_uprooted(const kiln__attempt *attempt);
void kiln__attempt_free(kiln__attempt *attempt);
