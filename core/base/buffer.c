/* A buffer doubles when it is full, so that appending takes constant time on average. */
#include "base/buffer.h"

#include <stdlib.h>

char *kiln__reserve(kiln__buffer *buffer, size_t size) {
  if (buffer->failed) return NULL;
  if (!buffer->at || size > buffer->capacity - buffer->size) {
    size_t capacity = 2 * buffer->size + size + 256;
    char *grown = realloc(buffer->at, capacity);
    buffer->failed = !grown;
    if (!grown) return NULL;
    buffer->at = grown;
    buffer->capacity = capacity;
  }
  return buffer->at + buffer->size;
}

void kiln__append(kiln__buffer *buffer, const void *data, size_t size) {
  char *room = size ? kiln__reserve(buffer, size) : NULL;
  if (!room) return;
  memcpy(room, data, size);
  buffer->size += size;
}

void kiln__consume(kiln__buffer *buffer, size_t size) {
  if (size == 0) return;
  buffer->size -= size;
  memmove(buffer->at, buffer->at + size, buffer->size);
}

void kiln__buffer_free(kiln__buffer *buffer) {
  free(buffer->at);
  *buffer = (kiln__buffer){0};
}
