/* The interface between libkiln, which links no Lua, and lib/kiln/interpreter.so, which does. The
 * two exchange messages in the wire encoding. lua/kiln/front/embed/init.lua lists the messages. */
#pragma once

#include "base/buffer.h"

/* Handles a message from Lua to the host. The reply lasts until the next call. */
typedef kiln__bytes kiln__upcall(void *host, kiln__bytes message);

typedef struct {
  /* Makes a Lua state for the installation at `prefix`. Returns NULL if memory runs out. */
  void *(*open)(const char *prefix, kiln__upcall *upcall, void *host);
  /* Gives Lua a message. On success `reply` is Lua's reply, and otherwise it is the text of Lua's
   * error. Either lasts until the next call. Lua uses `environment` in place of the process's,
   * which another thread may be changing. */
  bool (*call)(void *state, char **environment, kiln__bytes message, kiln__bytes *reply);
  void (*close)(void *state);
} kiln__interpreter;

/* The name of the kiln__interpreter that interpreter.so exports. */
#define KILN__INTERPRETER "kiln_interpreter"
