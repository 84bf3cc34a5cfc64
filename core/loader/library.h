/* Loading shared libraries, with the dynamic loader's traps covered. */
#pragma once

#include "base/files.h"

#include <link.h>

typedef struct {
  void *handle;
  struct link_map *map;
} kiln__library;

bool kiln__library_open(kiln__library *library, const char *path, kiln__path error);
void kiln__library_close(kiln__library *library);
/* A symbol of the library's own; dlsym would also find those of the libraries it needs. */
void *kiln__own_symbol(const kiln__library *library, const char *name);
/* Whether it needs no other library, not even the C library. */
bool kiln__stands_alone(const kiln__library *library);
/* Whether the library, or one that it needs, defines a symbol. */
bool kiln__reaches_symbol(const kiln__library *library, const char *name);
/* Keeps whichever of those defines it loaded for the life of the process. */
void kiln__pin_definer(const kiln__library *library, const char *name);
