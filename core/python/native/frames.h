/* Calls a function whose signature is known only at run time, faster than libffi would.
 *
 * The x86-64 and AArch64 ABIs pass integers and floats in separate registers, and give one word of
 * the stack to each argument that is left over. So a "frame" is an array with a word for each
 * integer register, each floating-point register and each place on the stack. The caller puts each
 * argument in its word. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined __x86_64__
enum { KILN__INTEGER_REGISTERS = 6 };
#elif defined __aarch64__ && !defined __AARCH64EB__
enum { KILN__INTEGER_REGISTERS = 8 };
#else
#error "this is written for x86-64 and little-endian AArch64"
#endif

enum { KILN__FLOAT_REGISTERS = 8, KILN__PARAMETERS_MAX = 64, KILN__WHAT_MAX = 500 };

/* Where the floating-point registers and the stack begin in a frame, and the size of a frame. */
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

/* The function to call. */
typedef struct {
  void *address;
  bool returns_float, uses_stack;
} kiln__target;

/* This is kiln_catch of core/loader/catch.cpp. Lua stores its address here when it first loads a
 * library that can throw. Linking to it would load the system's C++ runtime with the package, and
 * a kernel that needs a newer one could then not be loaded. */
typedef bool kiln__catcher(void (*body)(const void *, void *), const void *first, void *second,
                           char *what, size_t size);
extern kiln__catcher *volatile kiln__catch;

/* Calls the target, and leaves its result in the frame's first word. If the target throws, this
 * returns false and writes the exception's text to `what`, which has KILN__WHAT_MAX bytes. */
bool kiln__call(const kiln__target *target, kiln__word *frame, char *what);
