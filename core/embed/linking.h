/* Finds the tree that libkiln is in, and loads the interpreter from it. */
#pragma once

#include "base/files.h"
#include "embed/interpreter.h"

typedef struct {
  const kiln__interpreter *interpreter;
  kiln__path prefix;
  void *handles[3];
} kiln__linkage;

/* `linkage` starts as {0}, and is to be unlinked even after a failure. */
bool kiln__link(kiln__linkage *linkage, kiln__path error);
void kiln__unlink(kiln__linkage *linkage);
