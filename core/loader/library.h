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
/* Whether the library itself defines or uses one. */
bool kiln__mentions_symbol(const kiln__library *library, const char *name);
/* Keeps whichever library defines a symbol that it reaches loaded for the life of the process. */
void kiln__retain_definer(const kiln__library *library, const char *name);

/* What the checks beside this file share. A tag's value is 0, and its address NULL, if absent. */
uintptr_t kiln__dynamic_value(const struct link_map *map, int tag);
const void *kiln__dynamic_address(const struct link_map *map, int tag);
struct link_map *kiln__definer_of(void *symbol);
bool kiln__is_system(const char *path);
