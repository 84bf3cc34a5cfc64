/* The environment. A thread that works for a host uses a copy, since the host may change its own.
 */
#pragma once

#include <stdbool.h>

/* The copy that this thread uses, if it has one, and else the process's. Never NULL. */
char **kiln__environment(void);
/* NULL goes back to the process's. Returns the one before. */
char **kiln__use_environment(char **copy);
/* A copy of the process's, in one block for the caller to free; NULL if memory runs out. */
char **kiln__copy_environment(void);
/* Whether the process's is the same as a copy, which may be NULL. */
bool kiln__is_environment(char *const *copy);
