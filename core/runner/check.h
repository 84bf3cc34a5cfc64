/* Where steps cannot be traced, a plan's check takes the tracer's place. A check is a list of steps
 * that works out everything that the result depends on, more cheaply than a build does: running the
 * preprocessor is an example. The check's fingerprint is a digest of its outputs and of the files
 * that its depfiles name. An untraced entry is valid only while the fingerprint stays the same. */
#pragma once

#include "runner/messages.h"
#include "runner/watchdog.h"

typedef struct {
  kiln__digest fingerprint;      /* It is zero if there is an uncacheable reason. */
  kiln__path uncacheable_reason; /* why the check cannot verify the plan, or "" */
} kiln__check_result;

kiln__check_result kiln__run_check(kiln__store *store, const kiln__job *job,
                                   kiln__watchdog *watchdog);
