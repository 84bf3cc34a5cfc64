/* A hash map from byte strings to values. Each value is allocated together with its key and never
 * moves, so a pointer to a value stays valid until the map is freed. Keys cannot be removed. */
#pragma once

#include "base/buffer.h"

typedef struct kiln__pair kiln__pair;
typedef struct kiln__block kiln__block;

/* A map starts as {0}. */
typedef struct {
  kiln__pair **slots;
  size_t count, capacity;
  kiln__block *block; /* the newest of the blocks of memory that hold the pairs */
} kiln__map;

/* Returns the key's value, or NULL. */
void *kiln__map_find(const kiln__map *map, kiln__bytes key);
/* Returns the key's value, which for a new key is `size` zero bytes. Returns NULL if memory runs
 * out. */
void *kiln__map_add(kiln__map *map, kiln__bytes key, size_t size);
/* Returns the key of a value that is in a map. A NUL follows the key. */
kiln__bytes kiln__map_key(const void *value);
/* Returns all values in the order of their keys, followed by NULL. The caller frees the array.
 * Returns NULL if memory runs out. */
void **kiln__map_sorted(const kiln__map *map);
void kiln__map_free(kiln__map *map);
