/* An entry: what came of running a plan once. Its record is the fields below, in order. */
#pragma once

#include "store/layout.h"
#include "store/store.h"

typedef enum {
  KILN__BUILT,
  KILN__STEP_FAILED, /* a step failed of its own accord, and would again */
  KILN__FAILED,      /* the machine failed it: a full disk, say */
  KILN__MISSING,     /* a step's program could not be started */
  KILN__KILLED,      /* by SIGKILL, as when memory runs out */
  KILN__TIMED_OUT,   /* last */
} kiln__status;

/* What vouches for an entry. */
typedef enum { KILN__UNCACHED, KILN__DECLARED, KILN__TRACED } kiln__dependency_source;

/* Borrows from the record that it was read from. */
typedef struct {
  kiln__entry_id id;
  kiln__status status;
  kiln__dependency_source source;
  kiln__reader inputs;  /* ids of sets of facts */
  kiln__reader outputs; /* [name, digest]; of a failure, the files that were staged */
  uint64_t bytes;
  double seconds;     /* that it took */
  double created;     /* in seconds since 1970 */
  uint64_t step;      /* the one that failed, from 1 */
  const char *reason; /* why it did; or why what was built is not kept */
  kiln__bytes log;
  const char *backend, *name;
  /* The first release's records end here, and these are then zero. */
  uint64_t revision;        /* of the rules by which a job process judged that it could be kept */
  kiln__digest fingerprint; /* of an unwatched entry: what its plan's check gave, if it has one */
} kiln__entry;

enum { KILN__REVISION = 1 };

void kiln__entry_write(kiln__buffer *out, const kiln__entry *entry);
bool kiln__entry_read(kiln__bytes record, kiln__entry *entry);
/* Equal results share a folder, and no folder's name is ever reused for other content: the dynamic
 * loader would hand back the old code. */
kiln__digest kiln__variant_of(const kiln__entry *entry);
/* Whether revision 0 may have kept an entry wrongly. It judged refusals by the words in their logs,
 * trusted what unwatched plans declared, and had precompiled headers that could change a result. */
bool kiln__entry_is_suspect(kiln__entry entry);
char *kiln__entry_folder(const kiln__store *store, kiln__entry_id id, kiln__path folder);
/* When the entry was last used, in nanoseconds; 0 if its folder is gone. */
int64_t kiln__entry_used(const kiln__store *store, kiln__entry_id id);
void kiln__entry_touch(const kiln__store *store, kiln__entry_id id);

/* Puts the records of a key's entries, and mends the presence filter; or with no key, of all
 * entries. */
void kiln__entries(kiln__store *store, const kiln__digest *key, kiln__buffer *records);
/* Puts the records of served or retired entries whose keys begin with `start`. */
void kiln__list_entries(kiln__store *store, kiln__table table, kiln__bytes start,
                        kiln__buffer *records);
/* In one transaction: for each key, a text of its records, which is empty if they are bulky.
 * Nothing if the index cannot be read. */
void kiln__entries_of(kiln__store *store, kiln__reader keys, kiln__buffer *lists);

static inline kiln__bytes kiln__raw_id(const kiln__entry_id *id) {
  return (kiln__bytes){(const char *)id, sizeof *id};
}
