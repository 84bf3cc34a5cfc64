/* Running an attempt's steps, and judging how they ended. */
#pragma once

#include "runner/attempt.h"

/* Runs them in order until one fails, noting what they use and what the plan declares. */
bool kiln__run_steps(kiln__attempt *attempt, kiln__reader steps);
