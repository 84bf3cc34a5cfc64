/* Turns the paths that a job touches into facts. Each path is resolved here, a name at a time, so
 * that every link and folder on the way is a fact too. */
#pragma once

#include "inputs/snapshot.h"
#include "inputs/time_macros.h"

typedef enum {
  KILN__PROBES, /* stat or access: what is there matters as much as if it were read */
  KILN__READS,
  KILN__LISTS,
  KILN__CREATES,    /* makes it, if nothing is there */
  KILN__UPDATES,    /* the same, or else reads it */
  KILN__OVERWRITES, /* what was there no longer matters */
  KILN__REPLACES,   /* the same, for the name itself if it is a link */
  KILN__CONNECTS,
} kiln__use;

/* Starts with `before.store` and `search_path` set and all else zero. */
typedef struct {
  kiln__snapshot before; /* each path as it was when first touched */
  const char *search_path;
  const char *scratch; /* if set, a folder in the store that has no links on the way to it */
  /* When set, paths are being noted after the fact, and none may have changed since this time. */
  int64_t since;
  kiln__time_macros time_macros; /* may be set too */
  kiln__map paths, programs;
  kiln__path doubt; /* why the result must not be kept, or "" */
} kiln__recorder;

/* Notes that process `pid` is about to use an absolute path. */
void kiln__note(kiln__recorder *recorder, pid_t pid, const char *path, kiln__use use);
/* Keeps the result out of the cache. */
void kiln__doubt(kiln__recorder *recorder, const char *subject, const char *complaint);
/* Puts the facts. Returns false if there is doubt, as when an input changed during the job. */
bool kiln__conclude(kiln__recorder *recorder, kiln__buffer *facts);
void kiln__recorder_free(kiln__recorder *recorder);
