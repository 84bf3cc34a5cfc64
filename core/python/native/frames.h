/* Calls a function whose signature is known only at run time, faster than libffi would.
 *
 * The x86-64 and AArch64 ABIs pass integers and floats in separate registers, and give one word of
 * the stack to each argument that is left over. So a "frame" is an array with a word for each
 * integer register, each floating-point register and each place on the stack. The caller puts each
 * argument in its word. */
#pragma once

#include "launch/words.h"

#if defined __x86_64__
enum { KILN__INTEGER_REGISTERS = 6 };
#elif defined __aarch64__ && !defined __AARCH64EB__
enum { KILN__INTEGER_REGISTERS = 8 };
#else
#error "this is written for x86-64 and little-endian AArch64"
#endif

enum { KILN__FLOAT_REGISTERS = 8 };

/* Where the floating-point registers and the stack begin in a frame, and the size of a frame. */
enum {
  KILN__FLOATS = KILN__INTEGER_REGISTERS,
  KILN__STACK = KILN__FLOATS + KILN__FLOAT_REGISTERS,
  KILN__WORDS = KILN__STACK + KILN__PARAMETERS_MAX
};

/* The function to call. */
typedef struct {
  void *address;
  bool returns_float, uses_stack;
} kiln__target;

/* Lua stores the catcher here when it first loads a library that can throw. */
extern kiln__catcher *volatile kiln__catch;

/* Calls the target, and leaves its result in the frame's first word. If the target throws, this
 * returns false and writes the exception's text to `what`, which has KILN__WHAT_MAX bytes. */
bool kiln__call(const kiln__target *target, kiln__word *frame, char *what);
