/* The wire encoding, in which kiln writes its plans, records and messages. A value has only one
 * encoding, so keys are hashes of it. Every item begins with its size, so a reader can skip an item
 * and never copies one.
 *
 *   item   = header payload
 *   header = uint32: size of the payload << 2 | code
 *
 *   code  payload
 *   0     text:       bytes, then a NUL that the size does not count
 *   1     list:       item...
 *   2     number:     a double
 *   3     nil:        the byte 3
 *         boolean:    the byte 4, then the byte 0 or 1
 *         integer:    the byte 5, then an int64
 *         map:        the byte 6, then a key item and a value item for each pair
 *         extension:  the byte 7, then a text that names the extension, then item...
 *
 * The NUL lets C use a text where it lies. Headers, doubles and integers are little-endian.
 *
 * Whatever is stored or hashed uses only texts, lists and numbers, because the first release knew
 * no other type and its keys must still match. lua/kiln/base/plain.lua says how a stored value
 * spells booleans and maps. */
#pragma once

#include "base/buffer.h"

#include <stdint.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "wire copies numbers without swapping");

/* The numbers of these types are part of the format. */
typedef enum {
  KILN__TEXT,
  KILN__LIST,
  KILN__NUMBER,
  KILN__NIL,
  KILN__BOOLEAN,
  KILN__INTEGER,
  KILN__MAP,
  KILN__EXTENSION,
  KILN__NOTHING /* There is no item, or it is malformed or incomplete. */
} kiln__type;

/* The largest payload. A larger one fails the buffer, as running out of memory does. */
enum { KILN__ITEM_MAX = (1 << 30) - 1 };

/* Each of these appends one item. kiln__put_bytes writes a text that may hold NULs. */
void kiln__put_bytes(kiln__buffer *out, kiln__bytes bytes);
void kiln__put_text(kiln__buffer *out, const char *text);
void kiln__put_number(kiln__buffer *out, double number);
void kiln__put_nil(kiln__buffer *out);
void kiln__put_boolean(kiln__buffer *out, bool boolean);
void kiln__put_integer(kiln__buffer *out, int64_t integer);

/* Begins a list, a map or an extension, which holds the items that are put until kiln__close_list.
 * Returns the `start` to give to that function. */
size_t kiln__open_items(kiln__buffer *out, kiln__type type);
size_t kiln__open_list(kiln__buffer *out);
void kiln__close_list(kiln__buffer *out, size_t start);
/* Begins a text, which holds the bytes that are appended until kiln__close_text. */
size_t kiln__open_text(kiln__buffer *out);
void kiln__close_text(kiln__buffer *out, size_t start);

/* These two write an encoding with gaps, for a caller that would hash long texts where they lie.
 * The first puts a text without its bytes, and returns the offset where they belong. The second
 * ends a list whose items have gaps of `missing` bytes in all. */
size_t kiln__put_gap(kiln__buffer *out, size_t size);
void kiln__close_list_with_gaps(kiln__buffer *out, size_t start, size_t missing);

/* A cursor over items. Taking an item that is not there gives an empty value and sets `bad`, so a
 * parser can take every field and check once. Copy a reader to keep its place. */
typedef struct {
  const char *at, *end;
  bool bad;
} kiln__reader;

static inline kiln__reader kiln__read(kiln__bytes items) {
  return (kiln__reader){items.at, items.at + items.size, false};
}

/* Returns the encoding of the items that have not been taken. */
static inline kiln__bytes kiln__rest(kiln__reader in) {
  return (kiln__bytes){in.at, (size_t)(in.end - in.at)};
}

static inline bool kiln__more(const kiln__reader *in) {
  return in->at != in->end;
}

/* Returns the type of the next item, without taking it. */
kiln__type kiln__peek(const kiln__reader *in);
/* Takes an item of any type, and discards it. */
void kiln__skip(kiln__reader *in);

/* A text that is taken points into the reader's memory. */
kiln__bytes kiln__take_bytes(kiln__reader *in);
const char *kiln__take_text(kiln__reader *in);
/* Takes a text of exactly `size` bytes, and copies it to `value`. */
void kiln__take_fixed(kiln__reader *in, void *value, size_t size);
double kiln__take_number(kiln__reader *in);
/* Takes a number from 0 to 2^53. */
uint64_t kiln__take_count(kiln__reader *in);
bool kiln__take_boolean(kiln__reader *in);
int64_t kiln__take_integer(kiln__reader *in);
/* Takes a list, a map or an extension, and returns a reader of its items. */
kiln__reader kiln__take_items(kiln__reader *in, kiln__type type);
kiln__reader kiln__take_list(kiln__reader *in);

/* Appends what is left of `items` as one list. */
void kiln__put_list(kiln__buffer *out, kiln__reader items);
