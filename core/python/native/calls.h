/* What the calls of loaded functions and the launches of kernels share. */
#pragma once

#include "dlpack.h"
#include "frames.h"

#include <Python.h>

/* Whether an integer type, given by its DLPack code and bits, holds a value. */
static inline bool kiln__integer_fits(int64_t value, int code, int bits) {
  if (code == DL_INT) return (value < 0 ? ~value : value) >> (bits - 1) == 0;
  return value >= 0 && value >> (code == DL_BOOL ? 0 : bits - 1) <= 1;
}

/* Calls the target, and lets other threads run meanwhile. If it throws, this returns false, and
 * sets an exception of the class `error` that gives the target's `name`. */
bool kiln__run(const kiln__target *target, kiln__word *frame, const char *name, PyObject *error);
