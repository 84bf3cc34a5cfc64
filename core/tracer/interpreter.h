/* The interpreter that a program names, which the kernel opens with no call that a tracer sees. */
#pragma once

#include "base/files.h"

typedef enum { KILN__SCRIPT, KILN__BINARY, KILN__FOREIGN_BINARY } kiln__program_kind;

/* `interpreter` is "" if the program names none, or cannot be read. */
kiln__program_kind kiln__read_interpreter(const char *program, kiln__path interpreter);
