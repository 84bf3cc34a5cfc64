/* Byte strings: borrowed (kiln__bytes) and growing (kiln__buffer). */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <string.h>

#define KILN__COUNT(array) (sizeof(array) / sizeof((array)[0]))

typedef struct {
  const char *at;
  size_t size;
} kiln__bytes;

/* Starts as {0}. Running out of memory is sticky, so a writer checks `failed` once, at the end. */
typedef struct {
  char *at;
  size_t size, capacity;
  bool failed;
} kiln__buffer;

/* Makes room for `size` more bytes and returns where they would go, or NULL. */
char *kiln__reserve(kiln__buffer *buffer, size_t size);
void kiln__append(kiln__buffer *buffer, const void *data, size_t size);
void kiln__consume(kiln__buffer *buffer, size_t size);
void kiln__buffer_free(kiln__buffer *buffer);

static inline kiln__bytes kiln__view(const kiln__buffer *buffer) {
  return (kiln__bytes){buffer->at ? buffer->at : "", buffer->size};
}

static inline kiln__bytes kiln__text(const char *text) {
  return (kiln__bytes){text, strlen(text)};
}

static inline bool kiln__equal(const char *a, const char *b) {
  return strcmp(a, b) == 0;
}

static inline bool kiln__starts(const char *text, const char *prefix) {
  return strncmp(text, prefix, strlen(prefix)) == 0;
}
