/* The map uses open addressing with linear probing, and is never more than half full. */
#include "base/map.h"

#include "base/hash.h"

#include <stdalign.h>
#include <stdlib.h>

/* The key's bytes follow the value in the same allocation. */
struct kiln__pair {
  uint64_t hash;
  kiln__bytes key;
  alignas(max_align_t) char value[];
};

/* No pair is freed before the rest, so pairs are cut from blocks, which saves a malloc for each. */
struct kiln__block {
  kiln__block *older;
  size_t used, size;
  alignas(max_align_t) char bytes[];
};

enum { BLOCK_MIN = 1 << 10, BLOCK_MAX = 16 << 10 };

static bool add_block(kiln__map *map, size_t needed) {
  size_t size = map->block ? 2 * map->block->size : BLOCK_MIN;
  if (size > BLOCK_MAX) size = BLOCK_MAX;
  if (size < needed) size = needed;
  kiln__block *block = malloc(sizeof *block + size);
  if (!block) return false;
  *block = (kiln__block){.older = map->block, .size = size};
  map->block = block;
  return true;
}

/* Returns `size` zero bytes, or NULL. */
static void *allocate(kiln__map *map, size_t size) {
  size += -size % alignof(max_align_t);
  bool fits = map->block && size <= map->block->size - map->block->used;
  if (!fits && !add_block(map, size)) return NULL;
  char *bytes = map->block->bytes + map->block->used;
  map->block->used += size;
  return memset(bytes, 0, size);
}

static int compare(kiln__bytes a, kiln__bytes b) {
  int order = memcmp(a.at, b.at, a.size < b.size ? a.size : b.size);
  return order ? order : (a.size > b.size) - (a.size < b.size);
}

/* Returns the slot that holds the key, or the empty slot where it belongs. */
static kiln__pair **probe(const kiln__map *map, kiln__bytes key, uint64_t hash) {
  for (size_t i = hash;; i++) {
    kiln__pair **slot = &map->slots[i & (map->capacity - 1)];
    if (!*slot || ((*slot)->hash == hash && compare((*slot)->key, key) == 0)) return slot;
  }
}

static bool grow(kiln__map *map) {
  kiln__map grown = *map;
  grown.capacity = map->capacity ? 4 * map->capacity : 64;
  grown.slots = calloc(grown.capacity, sizeof(kiln__pair *));
  if (!grown.slots) return false;
  for (size_t i = 0; i < map->capacity; i++) {
    kiln__pair *pair = map->slots[i];
    if (pair) *probe(&grown, pair->key, pair->hash) = pair;
  }
  free(map->slots);
  *map = grown;
  return true;
}

void *kiln__map_find(const kiln__map *map, kiln__bytes key) {
  if (map->count == 0) return NULL;
  kiln__pair *pair = *probe(map, key, kiln__hash64(key.at, key.size));
  return pair ? pair->value : NULL;
}

void *kiln__map_add(kiln__map *map, kiln__bytes key, size_t size) {
  if (2 * map->count >= map->capacity && !grow(map)) return NULL;
  uint64_t hash = kiln__hash64(key.at, key.size);
  kiln__pair **slot = probe(map, key, hash);
  if (*slot) return (*slot)->value;
  kiln__pair *pair = allocate(map, sizeof *pair + size + key.size + 1);
  if (!pair) return NULL;
  pair->hash = hash;
  memcpy(pair->value + size, key.at, key.size);
  pair->key = (kiln__bytes){pair->value + size, key.size};
  *slot = pair;
  map->count++;
  return pair->value;
}

kiln__bytes kiln__map_key(const void *value) {
  return ((const kiln__pair *)((const char *)value - offsetof(kiln__pair, value)))->key;
}

static int by_key(const void *a, const void *b) {
  return compare(kiln__map_key(*(void *const *)a), kiln__map_key(*(void *const *)b));
}

void **kiln__map_sorted(const kiln__map *map) {
  void **values = calloc(map->count + 1, sizeof *values);
  if (!values) return NULL;
  for (size_t i = 0, found = 0; i < map->capacity; i++)
    if (map->slots[i]) values[found++] = map->slots[i]->value;
  qsort(values, map->count, sizeof *values, by_key);
  return values;
}

void kiln__map_free(kiln__map *map) {
  while (map->block) {
    kiln__block *older = map->block->older;
    free(map->block);
    map->block = older;
  }
  free(map->slots);
  *map = (kiln__map){0};
}
