/* Facts: what a job found when it looked at the file system. A set of them is, for each, a path
 * and a kiln__fact, as two texts. A set's id is a hash that leaves the hints out, so that entries
 * with the same inputs share one. */
#pragma once

#include "inputs/snapshot.h"

/* A fact's claim is one of these or a kiln__kind. */
enum {
  KILN__LISTING = 'n', /* a folder holds these names */
  KILN__PROGRAM = 'p', /* the first `count` files of this name on PATH are these */
};

typedef struct {
  uint32_t claim, count;
  kiln__digest value;
  /* While this matches, the fact holds with no further work. It is the stamp of the path, or of an
   * absent path's folder; for a program it is a hash of the PATH that the other facts cover. */
  uint64_t hint;
} kiln__fact;

void kiln__put_fact(kiln__buffer *facts, kiln__bytes path, kiln__fact fact);
/* Puts them without the hints that mean nothing on another machine. False if they are malformed. */
bool kiln__put_portable_facts(kiln__buffer *out, kiln__bytes facts);
kiln__digest kiln__facts_id(kiln__bytes facts);
/* Returns the path of the first fact that no longer holds, or NULL. Brings hints up to date, and
 * sets `improved` if that will spare the next check from reading a file. */
const char *kiln__check_facts(kiln__snapshot *snapshot, const char *search_path,
                              kiln__buffer *facts, bool *improved);
