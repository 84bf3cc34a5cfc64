/* The seam between libkiln, which links no Lua, and lib/kiln/interpreter.so, which does. They
 * exchange messages in the wire encoding; lua/kiln/front/embed/init.lua lists those. */
#pragma once

#include "base/buffer.h"

/* What Lua says to the host. The answer lasts until the next call. */
typedef kiln__bytes kiln__upcall(void *host, kiln__bytes message);

typedef struct {
  /* NULL if memory runs out. */
  void *(*open)(const char *prefix, kiln__upcall *upcall, void *host);
  /* Gives the answer, or why there is none; either lasts until the next call. `environment` stands
   * in for the process's, which another thread may be changing. */
  bool (*call)(void *state, char **environment, kiln__bytes message, kiln__bytes *answer);
  void (*close)(void *state);
} kiln__interpreter;

#define KILN__INTERPRETER "kiln_interpreter"
