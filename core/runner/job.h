/* The job process: one miss, from its message on standard input to its answer on standard output.
 * It is the steps' tracer and holds their slot, so both end with it. */
#pragma once

#include "runner/messages.h"

enum { KILN__TICKET_FD = 3, KILN__KEEPER_FD, KILN__SHORTCUT_KEEPER_FD };

int kiln__job_main(const char *folder, const char *helper, unsigned slot, kiln__tracing tracing);
