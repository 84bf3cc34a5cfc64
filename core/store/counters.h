/* Counters are sums to which all of a store's processes add, such as the number of cache hits.
 * Adding takes no transaction and never waits, so that a hit can afford it.
 *
 * Each set of counters is a sparse file, counters/NAME, of rows in the machine's byte order:
 *
 *   row = checksum value[KILN__COUNTERS] note
 *
 * A process takes any row whose byte-range lock is free, and is then its only writer, so no update
 * is lost. A reader adds up the rows, and skips those with a wrong checksum. The file is not
 * mapped, since a mapping would raise SIGBUS in the host once the file was truncated. Deleting the
 * folder zeroes all the counters. */
#pragma once

#include "store/store.h"

enum { KILN__COUNTERS = 6, KILN__NOTE_SIZE = 456 };

typedef struct {
  double values[KILN__COUNTERS];
  char note[KILN__NOTE_SIZE]; /* says what was counted, and is replaced by each addition */
} kiln__counts;

/* The row that a process added to last. It stays locked, so that the next addition to the same set
 * is one write. A zeroed kiln__counter_row holds none. */
typedef struct {
  pid_t owner; /* A forked child shares its parent's lock, so it must take a row of its own. */
  int fd;
  struct stat file;
  off_t offset;
  char name[NAME_MAX + 1];
  kiln__counts counts;
} kiln__counter_row;

/* Adds to the set `name`. The addition is dropped if the store cannot be written. */
void kiln__count(const kiln__store *store, kiln__counter_row *row, const char *name,
                 const kiln__counts *added);
void kiln__release_row(kiln__counter_row *row);
/* Returns the sums of the set `name`, with one of its notes. */
kiln__counts kiln__read_counts(const kiln__store *store, const char *name);
