/* Gives each thread a safe view of the environment variables. A host may call setenv at any time,
 * which would race with a thread of kiln's that reads `environ`. So such a thread uses a copy. */
#pragma once

#include <stdbool.h>

/* Returns this thread's copy if it has one, and otherwise the process's environment. The result is
 * never NULL. */
char **kiln__environment(void);
/* Makes this thread use `copy`, or the process's environment if `copy` is NULL. Returns the copy
 * that the thread used before. */
char **kiln__use_environment(char **copy);
/* Copies the process's environment into one block, which the caller frees. Returns NULL if memory
 * runs out. */
char **kiln__copy_environment(void);
/* Whether the process's environment still equals `copy`. It never equals NULL. */
bool kiln__is_environment(char *const *copy);
