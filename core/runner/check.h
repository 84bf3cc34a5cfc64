/* Where steps cannot be watched, a plan's check stands in. It is steps that work out again, more
 * cheaply than a build, all that the result depends on. Its fingerprint is a digest of its outputs
 * and of the files that its depfiles name. An unwatched entry serves only while that is the same.
 */
#pragma once

#include "runner/messages.h"
#include "runner/watchdog.h"

/* What came of running a check. */
typedef struct {
  kiln__digest fingerprint;      /* zero if there is doubt */
  kiln__path uncacheable_reason; /* why it cannot speak for the plan, or "" */
} kiln__finding;

kiln__finding kiln__run_check(kiln__store *store, const kiln__job *job, kiln__minder *minder);
