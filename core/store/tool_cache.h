/* A tool cache is a folder that a tool such as go or cargo keeps its own work in, from one job to
 * the next. It lies in the store, so nothing in it is a dependency.
 *
 * Each tool cache is the folder of an entry that is never served, and whose record holds its size.
 * So it counts towards the store's limits, and is pinned and evicted like any other entry. It is
 * only ever deleted whole, since kiln cannot know which of its files belong together.
 *
 *   objects/KEY-0/NAME   the tool's folder; KEY is a hash of its identity, its user and a number
 *   tool-locks           an empty file; a job locks the byte that KEY selects
 *
 * A job never waits for a tool cache. It takes the lowest number that it can lock. */
#pragma once

#include "store/entry.h"

typedef struct {
  /* The caller sets these fields. */
  const char *name;
  kiln__digest identity;
  bool is_shared;     /* Several jobs may use one folder at once. */
  uint64_t max_bytes; /* A larger folder is deleted as soon as no job is using it. */

  kiln__path path; /* the tool's folder */
  kiln__entry_id id;
  size_t pin;
  int locks;
} kiln__tool_cache;

/* Finds or makes a folder for this job to use. On failure the reason is in errno. */
bool kiln__tool_cache_open(kiln__store *store, kiln__tool_cache *cache);
/* Records the folder's size and its use, and lets other jobs and eviction have it. */
void kiln__tool_cache_close(kiln__store *store, kiln__tool_cache *cache);
