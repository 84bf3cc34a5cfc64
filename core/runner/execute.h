/* Running one step: as a process of its own, or in a fork of the plan's warm worker. */
#pragma once

#include "runner/attempt.h"

/* Names are within the work folder, and "" where the plan gives none. */
typedef struct {
  kiln__reader argv, depfiles;
  const char *program; /* for messages */
  const char *input, *output, *errors, *status;
  kiln__path folder;
  bool warm;
} kiln__step;

void kiln__take_step(const kiln__attempt *attempt, kiln__reader *steps, kiln__step *step);
kiln__outcome kiln__execute(kiln__attempt *attempt, const kiln__step *step);
/* Waits until the plan's worker is ready. */
kiln__outcome kiln__warm_up(kiln__attempt *attempt);
