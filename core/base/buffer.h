/* Byte strings that carry their size, and so may hold NULs. A kiln__bytes borrows its memory. A
 * kiln__buffer owns its memory and grows. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <string.h>

#define KILN__COUNT(array) (sizeof(array) / sizeof((array)[0]))

typedef struct {
  const char *at;
  size_t size;
} kiln__bytes;

/* A buffer starts as {0}. Once memory runs out, `failed` stays set and further writes do nothing,
 * so a writer needs to check only once, at the end. */
typedef struct {
  char *at;
  size_t size, capacity;
  bool failed;
} kiln__buffer;

/* Makes room for `size` more bytes and returns where they would go, or NULL. The caller adds what
 * it writes there to buffer->size. */
char *kiln__reserve(kiln__buffer *buffer, size_t size);
void kiln__append(kiln__buffer *buffer, const void *data, size_t size);
/* Removes the first `size` bytes. */
void kiln__consume(kiln__buffer *buffer, size_t size);
/* Frees the buffer's memory and resets it to {0}. */
void kiln__buffer_free(kiln__buffer *buffer);

/* Borrows the buffer's content until its next change. The pointer is never NULL. */
static inline kiln__bytes kiln__view(const kiln__buffer *buffer) {
  return (kiln__bytes){buffer->at ? buffer->at : "", buffer->size};
}

static inline kiln__bytes kiln__text(const char *text) {
  return (kiln__bytes){text, strlen(text)};
}

static inline bool kiln__equal(const char *a, const char *b) {
  return strcmp(a, b) == 0;
}

static inline bool kiln__same_bytes(kiln__bytes a, kiln__bytes b) {
  return a.size == b.size && (a.size == 0 || memcmp(a.at, b.at, a.size) == 0);
}

static inline bool kiln__starts(const char *text, const char *prefix) {
  return strncmp(text, prefix, strlen(prefix)) == 0;
}
