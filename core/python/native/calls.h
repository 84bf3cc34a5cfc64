/* What the calls of loaded functions and the launches of kernels share. */
#pragma once

#include "frames.h"

#include <Python.h>

/* Sets an exception of the class `error`, which says that the function `name` has thrown. */
void kiln__raise_thrown(PyObject *error, const char *name, const char *what);

/* Calls the target, and lets other threads run meanwhile. If it throws, this returns false, and
 * sets an exception of the class `error` that gives the target's `name`. */
bool kiln__run(const kiln__target *target, kiln__word *frame, const char *name, PyObject *error);
