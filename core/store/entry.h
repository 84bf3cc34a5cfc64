/* An entry is the result of running a plan once: its outputs or its error, and the manifests that
 * say when it is valid. One cache key may have several entries, built against different
 * dependencies. Each is a variant.
 *
 * An entry's outputs are a read-only folder, objects/KEY-VARIANT. The folder's mtime is the entry's
 * last use, so a cache hit writes nothing to the index. Its record is stored under its id, and is
 * also sent to remote caches. The record is a sequence of wire items (base/wire.h), in which
 * brackets mark a list:
 *
 *   record  = id status source [manifest-id...] [output...] bytes seconds created step
 *             reason log backend name extra?
 *   id      = a text of 32 bytes: the key, then the variant
 *   output  = [name digest]
 *   extra   = revision fingerprint
 *
 * The fields are those of kiln__entry. The first release wrote no `extra`. A reader ignores
 * whatever follows the fields that it knows, so a field can be added at the end. */
#pragma once

#include "store/layout.h"
#include "store/store.h"

/* How a build ended. The values are stored, and KILN__NO_MEMORY must stay the last. */
typedef enum {
  KILN__BUILT,
  KILN__STEP_FAILED, /* A step failed of its own accord, and would fail again. */
  KILN__FAILED,      /* The machine failed the build, as by a full disk. */
  KILN__MISSING,     /* A step's program could not be started. */
  KILN__KILLED,      /* A step got SIGKILL, as when memory runs out. */
  KILN__TIMED_OUT,
  KILN__NO_MEMORY, /* A step failed after it was refused memory. */
} kiln__status;

/* Where an entry's dependencies came from, from least to most reliable. An uncached entry is
 * delivered to the request that built it, and never served again. The values are stored. */
typedef enum { KILN__UNCACHED, KILN__DECLARED, KILN__TRACED } kiln__dependency_source;

/* An entry borrows its lists and texts from the record that it was read from. */
typedef struct {
  kiln__entry_id id;
  kiln__status status;
  kiln__dependency_source source;
  kiln__reader inputs;  /* the ids of its manifests: its own, then any from a prerequisite */
  kiln__reader outputs; /* its outputs; for a failure, the files that were staged */
  uint64_t bytes;       /* its size on disk */
  double seconds;       /* how long the build took */
  double created;       /* when it was built, in seconds since 1970 */
  uint64_t step;        /* the step that failed, counting from 1 */
  const char *reason;   /* why that step failed, or why a successful result is uncacheable */
  kiln__bytes log;      /* what the steps printed */
  const char *backend, *name;
  /* The first release's records end here, and these two are then zero. */
  uint64_t revision;        /* the version of the rules by which it was found cacheable */
  kiln__digest fingerprint; /* for an untraced entry, the result of its plan's check, if any */
} kiln__entry;

enum { KILN__REVISION = 1 };

/* An untraced entry has this fingerprint if its plan has no check, and its worker reported all its
 * dependencies. No check gives it, so a kiln that knows nothing of reports never uses the entry. */
#define KILN__REPORTED ((kiln__digest){"worker's report"})

void kiln__entry_write(kiln__buffer *out, const kiln__entry *entry);
/* Returns false if the record is malformed. */
bool kiln__entry_read(kiln__bytes record, kiln__entry *entry);
/* Computes an entry's variant from its manifests and outputs. Equal results then share a folder,
 * and no folder's name is ever reused for other content. That matters because the dynamic loader
 * knows a library by its path, and would hand back the old code. */
kiln__digest kiln__variant_of(const kiln__entry *entry);
/* Whether the first release (revision 0) may have cached an entry wrongly. It chose which failures
 * to cache by the words in their logs, trusted what untraced plans declared, and used precompiled
 * headers that could change a result. */
bool kiln__entry_is_suspect(kiln__entry entry);
char *kiln__entry_folder(const kiln__store *store, kiln__entry_id id, kiln__path folder);
/* Returns when the entry was last used, in nanoseconds since 1970, or 0 if its folder is gone. */
int64_t kiln__entry_used(const kiln__store *store, kiln__entry_id id);
/* Marks the entry as used now. */
void kiln__entry_touch(const kiln__store *store, kiln__entry_id id);

/* Appends the records of a key's entries to `records`, as wire texts. It also adds the key to the
 * presence filter if it was missing there. If `key` is NULL, it appends the records of all
 * entries. */
void kiln__entries(kiln__store *store, const kiln__digest *key, kiln__buffer *records);
/* Appends the records whose ids begin with `start`. `table` is KILN__ENTRIES or
 * KILN__TOMBSTONES. */
void kiln__list_entries(kiln__store *store, kiln__table table, kiln__bytes start,
                        kiln__buffer *records);
/* Appends a key's records, within a transaction that the caller has begun. */
void kiln__scan_entries(kiln__store *store, kiln__digest key, kiln__buffer *records);

static inline kiln__bytes kiln__raw_id(const kiln__entry_id *id) {
  return (kiln__bytes){(const char *)id, sizeof *id};
}
