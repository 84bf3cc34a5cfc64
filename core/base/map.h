/* A map from byte strings to values of one size. Values never move. */
#pragma once

#include "base/buffer.h"

typedef struct kiln__pair kiln__pair;

/* Starts as {0}. */
typedef struct {
  kiln__pair **slots;
  size_t count, capacity;
} kiln__map;

void *kiln__map_find(const kiln__map *map, kiln__bytes key);
/* The key's value, added as `size` zero bytes if it is new. NULL when out of memory. */
void *kiln__map_add(kiln__map *map, kiln__bytes key, size_t size);
/* The key of a value in a map, with a NUL after it. */
kiln__bytes kiln__map_key(const void *value);
/* All values in order of their keys, then NULL. The caller frees the array. */
void **kiln__map_sorted(const kiln__map *map);
void kiln__map_free(kiln__map *map);
