#include "embed/values.h"

#include "embed/engine.h"

#include <math.h>
#include <stdlib.h>

enum { MISTAKE = -1, DEPTH_MAX = 30 };

void kiln__put_address(kiln__buffer *out, const void *address) {
  kiln__put_bytes(out, (kiln__bytes){(const char *)&address, sizeof address});
}

void *kiln__take_address(kiln__reader *in) {
  void *address;
  kiln__take_fixed(in, &address, sizeof address);
  return address;
}

static const char *find_mistake(const kiln_value *value, int depth) {
  kiln_type type = value->type;
  bool has_items = type == KILN_TEXT || type == KILN_LIST || type == KILN_TABLE;
  if ((unsigned)type > KILN_UNSIGNED) return "a value is of no known type";
  if (depth > DEPTH_MAX) return "a value holds itself, or is more than 30 deep";
  if (has_items && value->size > KILN__ITEM_MAX) return "a value is over the limit of 1 GB";
  bool needs_pointer = has_items ? value->size > 0 : type == KILN_TENSOR || type == KILN_JOB;
  return needs_pointer && !value->pointer ? "a text, list, tensor or job is NULL" : NULL;
}

static void put_mistake(kiln__buffer *out, const char *mistake) {
  size_t list = kiln__open_list(out);
  kiln__put_number(out, MISTAKE);
  kiln__put_text(out, mistake);
  kiln__close_list(out, list);
}

static bool put_at(kiln__buffer *out, const kiln_value *value, int depth);

/* It stops at the first mistake, as a value that holds itself twice would never end. */
static bool put_tagged(kiln__buffer *out, const kiln_value *value, int depth) {
  kiln_type type = value->type;
  size_t list = kiln__open_list(out);
  size_t count = type == KILN_LIST ? value->size : type == KILN_TABLE ? 2 * value->size : 0;
  bool ok = true;
  kiln__put_number(out, type);
  if (type == KILN_INTEGER || type == KILN_UNSIGNED)
    kiln__put_bytes(out, (kiln__bytes){(const char *)&value->integer, sizeof value->integer});
  if (type == KILN_POINTER || type == KILN_TENSOR) kiln__put_address(out, value->pointer);
  if (type == KILN_BOOLEAN || type == KILN_TENSOR) kiln__put_number(out, value->integer != 0);
  if (type == KILN_JOB) kiln__put_number(out, value->job->id);
  if (type == KILN_FLOAT) kiln__put_number(out, value->number);
  if (type == KILN_FLOAT) kiln__put_number(out, value->size == sizeof(float));
  for (size_t i = 0; ok && i < count; i++) ok = put_at(out, &value->items[i], depth + 1);
  kiln__close_list(out, list);
  return ok;
}

static bool put_at(kiln__buffer *out, const kiln_value *value, int depth) {
  const char *mistake = find_mistake(value, depth);
  if (mistake)
    put_mistake(out, mistake);
  else if (value->type == KILN_NUMBER)
    kiln__put_number(out, value->number);
  else if (value->type == KILN_TEXT)
    kiln__put_bytes(out, (kiln__bytes){value->size ? value->text : "", value->size});
  else
    return put_tagged(out, value, depth);
  return !mistake;
}

void kiln__put_value(kiln__buffer *out, const kiln_value *value) {
  put_at(out, value ? value : &(kiln_value){.type = KILN_NIL}, 0);
}

void kiln__put_name(kiln__buffer *out, const char *text) {
  if (text)
    kiln__put_text(out, text);
  else
    put_mistake(out, "a name or text is NULL");
}

void kiln__put_values(kiln__buffer *out, const kiln_value *values, size_t count) {
  kiln__put_value(out, &(kiln_value){.type = KILN_LIST, .size = count, .items = values});
}

/* How many items there are; with `deep`, within them too. */
static size_t count_items(kiln__reader in, bool deep) {
  size_t count = 0;
  for (kiln__type type; (type = kiln__peek(&in)) != KILN__NOTHING; count++) {
    if (type == KILN__TEXT) kiln__take_bytes(&in);
    if (type == KILN__NUMBER) kiln__take_number(&in);
    if (type != KILN__LIST) continue;
    kiln__reader items = kiln__take_list(&in);
    count += deep ? count_items(items, true) : 0;
  }
  return count;
}

static kiln_value of_number(double number) {
  bool is_whole = number >= -0x1p63 && number < 0x1p63 && (double)(int64_t)number == number;
  if (number == 0 && signbit(number)) is_whole = false;
  return (kiln_value){.type = is_whole ? KILN_INTEGER : KILN_NUMBER,
                      .integer = is_whole ? (int64_t)number : 0,
                      .number = number};
}

/* Its items are taken from `spare`. */
static kiln_value take_value(kiln__reader *from, kiln_value **spare) {
  if (kiln__peek(from) == KILN__NUMBER) return of_number(kiln__take_number(from));
  if (kiln__peek(from) == KILN__TEXT) {
    kiln__bytes text = kiln__take_bytes(from);
    return (kiln_value){.type = KILN_TEXT, .size = text.size, .text = text.at};
  }
  kiln__reader in = kiln__take_list(from);
  kiln_value value = {.type = (kiln_type)kiln__take_count(&in)};
  if (value.type == KILN_BOOLEAN) value.integer = (int64_t)kiln__take_count(&in);
  bool is_unsigned = value.type == KILN_UNSIGNED;
  if (value.type == KILN_INTEGER || is_unsigned)
    kiln__take_fixed(&in, &value.integer, sizeof value.integer);
  if (value.type == KILN_POINTER) value.pointer = kiln__take_address(&in);
  value.number = is_unsigned ? (double)(uint64_t)value.integer : (double)value.integer;
  if (value.type != KILN_LIST && value.type != KILN_TABLE) return value;
  size_t count = count_items(in, false);
  kiln_value *items = *spare;
  *spare += count;
  for (size_t i = 0; i < count; i++) items[i] = take_value(&in, spare);
  value.items = items;
  value.size = value.type == KILN_TABLE ? count / 2 : count;
  return value;
}

/* A lone text is moved to the start of the copy, which two values leave as aligned as the block. */
kiln_value *kiln__read_value(kiln__bytes encoded) {
  size_t count = count_items(kiln__read(encoded), true) + 1;
  kiln_value *block = malloc(count * sizeof *block + encoded.size), *spare;
  if (!block) return NULL;
  encoded.at = memcpy(block + count, encoded.at, encoded.size);
  kiln__reader in = kiln__read(encoded);
  spare = block + 1;
  *block = take_value(&in, &spare);
  if (block->type == KILN_TEXT) block->text = memmove(block + count, block->text, block->size + 1);
  return block;
}

const kiln_value *kiln_get(const kiln_value *table, const char *key) {
  static const kiln_value NIL = {.type = KILN_NIL};
  size_t size = key ? strlen(key) : 0;
  for (size_t i = 0; key && table && table->type == KILN_TABLE && i < table->size; i++) {
    const kiln_value *pair = &table->items[2 * i];
    if (pair->type == KILN_TEXT && pair->size == size && memcmp(pair->text, key, size) == 0)
      return pair + 1;
  }
  return &NIL;
}
