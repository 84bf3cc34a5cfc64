/* The one encoding of plans, records and messages. It is canonical, so keys are hashes of it.
 *
 *   item    = header payload
 *   header  = uint32: size of the payload << 2 | type
 *   payload = bytes, then a NUL not counted in the size   (text)
 *           | item...                                     (list)
 *           | double                                      (number)
 *
 * Numbers and headers are in the machine's byte order. */
#pragma once

#include "base/buffer.h"

#include <stdint.h>

typedef enum { KILN__TEXT, KILN__LIST, KILN__NUMBER, KILN__NOTHING } kiln__type;

enum { KILN__ITEM_MAX = (1 << 30) - 1 };

void kiln__put_bytes(kiln__buffer *out, kiln__bytes bytes);
void kiln__put_text(kiln__buffer *out, const char *text);
void kiln__put_number(kiln__buffer *out, double number);
/* Items put between these two form a list. `start` is what opening it returned. */
size_t kiln__open_list(kiln__buffer *out);
void kiln__close_list(kiln__buffer *out, size_t start);

/* A cursor over items. Taking what is not there gives an empty value and sets `bad`, so a parser
 * takes every field and checks once. Copy a reader to keep its place. */
typedef struct {
  const char *at, *end;
  bool bad;
} kiln__reader;

static inline kiln__reader kiln__read(kiln__bytes items) {
  return (kiln__reader){items.at, items.at + items.size, false};
}

static inline kiln__bytes kiln__rest(kiln__reader in) {
  return (kiln__bytes){in.at, (size_t)(in.end - in.at)};
}

static inline bool kiln__more(const kiln__reader *in) {
  return in->at != in->end;
}

/* The type of the next item; KILN__NOTHING if it is not all there. */
kiln__type kiln__peek(const kiln__reader *in);
kiln__bytes kiln__take_bytes(kiln__reader *in);
const char *kiln__take_text(kiln__reader *in);
/* Takes a text of exactly `size` bytes. */
void kiln__take_fixed(kiln__reader *in, void *value, size_t size);
double kiln__take_number(kiln__reader *in);
/* Takes a number from 0 to 2^53. */
uint64_t kiln__take_count(kiln__reader *in);
kiln__reader kiln__take_list(kiln__reader *in);
/* Puts what is left of `items` as one list. */
void kiln__put_list(kiln__buffer *out, kiln__reader items);
