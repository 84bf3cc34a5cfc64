/* Logs hold what must outlive eviction, such as autotuning results. A log is a file that many
 * processes append to, and that a writer now and then replaces with a shorter one. The kernel keeps
 * each append in one piece. The content is the caller's, whose reader must skip a record that a
 * crash cut short.
 *
 *   v1/logs/KIND/NAME               a log
 *   v1/logs/draft                   the next content of a log that is being replaced
 *   v1/logs/retired/SIZE.KIND.NAME  the old file of a log that was replaced when it had SIZE bytes
 *
 * Writers lock the folder `logs`. But kiln 0.1.0, which may share the cache, does not, nor does a
 * writer whose wait for the lock has timed out. So someone may append to a log's old file after it
 * has been replaced. The old file is therefore kept under retired/. Once nobody has it open,
 * whatever follows its first SIZE bytes is carried over to the new log. */
#pragma once

#include "store/store.h"

typedef struct {
  const char *kind, *name; /* Neither has a slash, and `kind` has no dot. */
} kiln__log;

/* Appends to a log, creating it if need be. It waits up to `timeout` seconds for the lock, and then
 * appends without it. */
bool kiln__log_append(const kiln__store *store, kiln__log log, kiln__bytes text, double timeout);
/* Replaces a log's content with `text`, or removes the log if `text` is empty. It fails with EAGAIN
 * if the log no longer equals `old`, or if another writer keeps the lock. A crash leaves either the
 * old content or the new. */
bool kiln__log_replace(const kiln__store *store, kiln__log log, kiln__bytes old, kiln__bytes text);
/* Carries late appends over from old files to their logs. Readers call this first; the two
 * functions above do it themselves. */
void kiln__log_carry_over(const kiln__store *store);
