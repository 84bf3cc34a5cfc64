/* Writes down the *traits* of a launch's arguments: everything about them that Lua's checks and its
 * choice of a variant can depend on. Nothing is judged or classified here. Lua does that for the
 * first launch with some traits, and the traits then serve as the key under which its answer is
 * kept (see routes.h). So a new check in Lua needs a trait here, unless routes.c makes it as it
 * stores the argument.
 *
 *   any value  its position, and its type in the host's language
 *   a number   whether it is 0, 1 or a multiple of 16, and the narrowest type that holds it
 *   an address whether it is null or a multiple of 16
 *   a tensor   also its element and its device, and whether it is read-only or strided
 *
 * The value of a constant, and of an argument that a kernel is tuned on, is a trait too. Such an
 * argument is called *exact*. */
#pragma once

#include "launch/words.h"

#include <string.h>

/* The most values that a launch has, with its options and the backend's keywords. */
enum { KILN__VALUES_MAX = KILN__PARAMETERS_MAX + 16, KILN__KEY_MAX = 4096 };

typedef enum {
  KILN__ABSENT,
  KILN__NONE,
  KILN__SIGNED,   /* An integer that fits an int64_t, or a boolean. */
  KILN__UNSIGNED, /* A larger one. */
  KILN__REAL,
  KILN__ADDRESS, /* Memory, or a device's stream. */
  KILN__CONSTANT /* A text, or an object that is known by its identity. */
} kiln__form;

typedef struct {
  kiln__form form;
  kiln__word word;
} kiln__argument;

typedef struct {
  size_t size;
  char bytes[KILN__KEY_MAX];
} kiln__key;

/* What a key has for each value. It has no padding, as keys are compared by their bytes. The caller
 * sets the first two fields, and the functions below set the rest. */
typedef struct {
  uint64_t type;
  uint8_t position, flags, code, bits;
  int16_t device_type, device_id;
} kiln__record;

/* The flags of a tensor that the caller sets. */
enum { KILN__IS_READ_ONLY = 4, KILN__IS_STRIDED = 8 };

/* These return false if the key is full, or if only Lua can deal with the value. */
static inline bool kiln__key_bytes(kiln__key *key, const void *bytes, size_t size) {
  if (size > KILN__KEY_MAX - key->size) return false;
  memcpy(key->bytes + key->size, bytes, size);
  key->size += size;
  return true;
}

static inline bool kiln__key_record(kiln__key *key, const kiln__record *record) {
  return kiln__key_bytes(key, record, sizeof *record);
}

bool kiln__key_number(kiln__key *key, kiln__record record, bool is_exact,
                      const kiln__argument *number);
bool kiln__key_text(kiln__key *key, kiln__record record, const char *text, size_t size);
/* These two also set `argument`. */
bool kiln__key_address(kiln__key *key, kiln__record record, uint64_t address,
                       kiln__argument *argument);
bool kiln__key_tensor(kiln__key *key, kiln__record record, const dl_tensor *tensor,
                      kiln__argument *argument);
