/* The effects of a command that ran in place are all that its caller can tell of it: its status,
 * what it printed, and the paths that it left changed. They are the one output of its entry.
 *
 *   effects = status [chunk...] [change...]       the chunks are those of output.h
 *   change  = [path "f" mode content]             a file
 *           | [path "l" 0 target]                 a symbolic link
 *           | [path "d" mode ""]                  a new folder
 *           | [path "a" 0 ""]                     a file or link that is now absent
 *
 * These are wire items (base/wire.h), and brackets mark a list. The changes are sorted, so a folder
 * comes before what is in it. A path is relative to the command's folder if it is in that folder or
 * in the base of its checkout (deps/checkout.h), and is otherwise absolute. */
#pragma once

#include "deps/recorder.h"

#define KILN__EFFECTS "kiln-effects"

enum { KILN__EFFECTS_MAX = 500 << 20 }; /* This much fits in a result archive. */

typedef struct {
  int status; /* the exit status */
  kiln__reader output, changes;
} kiln__effects;

typedef struct {
  const char *path;
  kiln__kind kind;
  mode_t mode;
  kiln__bytes content;
} kiln__change;

/* Appends the effects of a command that has just run in `folder`, for `seconds`. If any path that
 * it left changed could not be restored exactly, the result is marked uncacheable. */
void kiln__put_effects(kiln__buffer *out, int status, kiln__reader output, kiln__recorder *recorder,
                       const char *folder, double seconds);
kiln__change kiln__take_change(kiln__reader *changes);
/* Returns false if the effects are malformed. */
bool kiln__effects_read(kiln__bytes bytes, kiln__effects *effects);
