/* libkiln links only the C library, so that it cannot clash with a host's own Lua or libuv. This
 * module finds the installation that libkiln is in, and loads the interpreter from there. */
#pragma once

#include "base/files.h"
#include "embed/interpreter.h"

typedef struct {
  const kiln__interpreter *interpreter;
  kiln__path prefix; /* The folder of the installation. */
  void *own_handle, *lmdb_handle, *interpreter_handle;
} kiln__linkage;

/* Fills `linkage`, which starts as {0}. On failure it returns false and writes the reason to
 * `error`. The caller must call kiln__unlink in either case. */
bool kiln__link(kiln__linkage *linkage, kiln__path error);
void kiln__unlink(kiln__linkage *linkage);
