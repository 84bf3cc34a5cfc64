/* Calls a function whose signature is known only at run time. The x86-64 and AArch64 ABIs give
 * integers and floats registers of their own, and a word on the stack to each that is left over. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#if defined __x86_64__
enum { KILN__INTEGER_REGISTERS = 6 };
#elif defined __aarch64__ && !defined __AARCH64EB__
enum { KILN__INTEGER_REGISTERS = 8 };
#else
#error "this is written for x86-64 and little-endian AArch64"
#endif

enum { KILN__FLOAT_REGISTERS = 8, KILN__PARAMETERS_MAX = 64, KILN__WHAT_MAX = 500 };

/* Where each kind of word begins in a frame. */
enum {
  KILN__FLOATS = KILN__INTEGER_REGISTERS,
  KILN__STACK = KILN__FLOATS + KILN__FLOAT_REGISTERS,
  KILN__WORDS = KILN__STACK + KILN__PARAMETERS_MAX
};

typedef union {
  uint64_t integer;
  double wide;
  float narrow;
  const void *pointer;
} kiln__word;

typedef struct {
  void *address;
  bool returns_float, uses_stack;
} kiln__target;

/* The result replaces the first word. False if it threw, and `what` then says what. */
#ifdef __cplusplus
extern "C"
#endif
    bool
    kiln__call(const kiln__target *target, kiln__word *frame, char *what);
