/* Makes the `argv` and `envp` that execve needs for a step or a worker. The environment holds only
 * the job's variables and a few defaults, so nothing leaks in from the runner's own. */
#pragma once

#include "runner/messages.h"

typedef struct {
  char **argv, **env; /* They point into the job's message, and into the buffers below. */
  kiln__buffer arguments, variables, defaults;
} kiln__exec_args;

/* `extra` has more variables, as wire texts. `home` becomes HOME and TMPDIR, unless those are set.
 * Returns false if memory runs out; the caller must free `args` in either case. */
bool kiln__exec_args_make(kiln__exec_args *args, const kiln__job *job, kiln__reader argv,
                          const char *home, kiln__bytes extra);
void kiln__exec_args_free(kiln__exec_args *args);
