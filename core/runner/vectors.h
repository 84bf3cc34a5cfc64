/* The argument and environment vectors for one of a job's programs. */
#pragma once

#include "runner/messages.h"

typedef struct {
  char **argv, **env; /* They point into the job, and into what follows. */
  kiln__buffer arguments, variables, defaults;
} kiln__vectors;

/* `home` is its HOME and TMPDIR, unless the job sets those. Free the vectors even on failure. */
bool kiln__vectors_make(kiln__vectors *vectors, const kiln__job *job, kiln__reader argv,
                        const char *home);
void kiln__vectors_free(kiln__vectors *vectors);
