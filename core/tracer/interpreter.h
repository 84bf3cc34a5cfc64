/* Finds the interpreter that a program names: the "#!" line of a script, or the dynamic loader of
 * an ELF binary. The kernel opens that file without any system call that a tracer could see, yet
 * the result depends on it. */
#pragma once

#include "base/files.h"

/* A foreign binary is an ELF file that is not 64-bit. */
typedef enum { KILN__SCRIPT, KILN__BINARY, KILN__FOREIGN_BINARY } kiln__program_kind;

/* Returns the program's kind. `interpreter` is "" if the program names none, or cannot be read. */
kiln__program_kind kiln__read_interpreter(const char *program, kiln__path interpreter);
