/* Logs: files that are added to, and now and then replaced by a shorter one. Eviction leaves them
 * alone. The kernel keeps each addition in one piece; a reader skips one that a crash cut short.
 *
 *   v1/logs/KIND/NAME               a log
 *   v1/logs/draft                   what is about to replace one
 *   v1/logs/retired/SIZE.KIND.NAME  a log that was replaced when it had SIZE bytes
 *
 * Writers lock the folder `logs`. But the first release's do not, nor does one whose patience has
 * run out, so a log may be added to even after it is replaced. It is therefore retired, and once
 * nobody has it open, what has been added since is carried over. */
#pragma once

#include "store/store.h"

typedef struct {
  const char *kind, *name; /* Neither has a slash, and `kind` has no dot. */
} kiln__log;

/* Adds to a log, making it if need be. It waits up to `patience` seconds for other writers. */
bool kiln__log_append(const kiln__store *store, kiln__log log, kiln__bytes text, double patience);
/* Gives a log new content, or with none removes it. Fails with EAGAIN if it no longer holds `old`,
 * or if another writer keeps the lock. A crash leaves either the old content or the new. */
bool kiln__log_replace(const kiln__store *store, kiln__log log, kiln__bytes old, kiln__bytes text);
/* Carries over what was added to retired logs. The other two begin by doing so. */
void kiln__log_carry_over(const kiln__store *store);
