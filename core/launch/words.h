/* What every call of compiled code from C needs: the word that holds an argument, its range check,
 * and the function that catches C++ exceptions. */
#pragma once

#include "launch/dlpack.h"

#include <stdbool.h>
#include <stddef.h>

enum { KILN__PARAMETERS_MAX = 64, KILN__WHAT_MAX = 500 };

typedef union {
  uint64_t integer;
  double wide;
  float narrow;
  const void *pointer;
} kiln__word;

/* Whether an integer type, given by its DLPack code and bits, holds a value. */
static inline bool kiln__integer_fits(int64_t value, int code, int bits) {
  if (code == DL_INT) return (value < 0 ? ~value : value) >> (bits - 1) == 0;
  return value >= 0 && value >> (code == DL_BOOL ? 0 : bits - 1) <= 1;
}

/* This is kiln_catch of core/loader/catch.cpp, whose address Lua gives once it has loaded a library
 * that can throw. Linking to it would load the system's C++ runtime with kiln, and a kernel that
 * needs a newer one could then not be loaded. */
typedef bool kiln__catcher(void (*body)(const void *, void *), const void *first, void *second,
                           char *what, size_t size);

/* The message for an exception. It takes the function's name and the exception's text. */
#define KILN__THREW "%s threw a C++ exception: %s"
