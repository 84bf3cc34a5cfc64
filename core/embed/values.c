/* Encodes and decodes kiln_values, as values.h describes. */
#include "embed/values.h"

#include "embed/job.h"

#include <math.h>
#include <stdlib.h>

enum { DEPTH_MAX = 30 };

void kiln__put_address(kiln__buffer *out, const void *address) {
  kiln__put_bytes(out, (kiln__bytes){(const char *)&address, sizeof address});
}

void *kiln__take_address(kiln__reader *in) {
  void *address;
  kiln__take_fixed(in, &address, sizeof address);
  return address;
}

/* Returns why a value cannot be encoded, or NULL if it can. Its items are not examined. */
static const char *find_mistake(const kiln_value *value, int depth) {
  kiln_type type = value->type;
  bool has_size = type == KILN_TEXT || type == KILN_LIST || type == KILN_TABLE;
  if ((unsigned)type > KILN_UNSIGNED) return "a value is of no known type";
  if (depth > DEPTH_MAX) return "a value holds itself, or is more than 30 deep";
  if (has_size && value->size > KILN__ITEM_MAX) return "a value is over the limit of 1 GB";
  bool needs_pointer = has_size ? value->size > 0 : type == KILN_TENSOR || type == KILN_JOB;
  return needs_pointer && !value->pointer ? "a text, list, tensor or job is NULL" : NULL;
}

static void put_mistake(kiln__buffer *out, const char *mistake) {
  size_t start = kiln__open_items(out, KILN__EXTENSION);
  kiln__put_text(out, "mistake");
  kiln__put_text(out, mistake);
  kiln__close_list(out, start);
}

static void put_extension(kiln__buffer *out, const kiln_value *value) {
  size_t start = kiln__open_items(out, KILN__EXTENSION);
  if (value->type == KILN_UNSIGNED) {
    kiln__put_text(out, "unsigned");
    kiln__put_bytes(out, (kiln__bytes){(const char *)&value->integer, sizeof value->integer});
  } else if (value->type == KILN_FLOAT) {
    kiln__put_text(out, value->size == sizeof(float) ? "float" : "double");
    kiln__put_number(out, value->number);
  } else if (value->type == KILN_POINTER) {
    kiln__put_text(out, "pointer");
    kiln__put_address(out, value->pointer);
  } else if (value->type == KILN_TENSOR) {
    kiln__put_text(out, "tensor");
    kiln__put_address(out, value->pointer);
    kiln__put_boolean(out, value->integer != 0);
  } else {
    kiln__put_text(out, "job");
    kiln__put_number(out, value->job->id);
  }
  kiln__close_list(out, start);
}

static bool put_nested(kiln__buffer *out, const kiln_value *value, int depth);

/* Appends a list or a table. It stops at the first mistake, because the work on a list that holds
 * itself twice would double at every level. */
static bool put_items(kiln__buffer *out, const kiln_value *value, int depth) {
  bool is_table = value->type == KILN_TABLE;
  size_t count = is_table ? 2 * value->size : value->size;
  size_t start = kiln__open_items(out, is_table ? KILN__MAP : KILN__LIST);
  bool ok = true;
  for (size_t i = 0; ok && i < count; i++) ok = put_nested(out, &value->items[i], depth + 1);
  kiln__close_list(out, start);
  return ok;
}

/* Returns false if the value is or holds a mistake. */
static bool put_nested(kiln__buffer *out, const kiln_value *value, int depth) {
  const char *mistake = find_mistake(value, depth);
  if (mistake) {
    put_mistake(out, mistake);
    return false;
  }
  switch (value->type) {
  case KILN_NIL:
    kiln__put_nil(out);
    return true;
  case KILN_BOOLEAN:
    kiln__put_boolean(out, value->integer != 0);
    return true;
  case KILN_INTEGER:
    kiln__put_integer(out, value->integer);
    return true;
  case KILN_NUMBER:
    kiln__put_number(out, value->number);
    return true;
  case KILN_TEXT:
    kiln__put_bytes(out, (kiln__bytes){value->size ? value->text : "", value->size});
    return true;
  case KILN_LIST:
  case KILN_TABLE:
    return put_items(out, value, depth);
  default:
    put_extension(out, value);
    return true;
  }
}

void kiln__put_value(kiln__buffer *out, const kiln_value *value) {
  put_nested(out, value ? value : &(kiln_value){.type = KILN_NIL}, 0);
}

void kiln__put_required_text(kiln__buffer *out, const char *text) {
  if (text)
    kiln__put_text(out, text);
  else
    put_mistake(out, "a name or text is NULL");
}

void kiln__put_arguments(kiln__buffer *out, const kiln_value *values, size_t count) {
  kiln__put_value(out, &(kiln_value){.type = KILN_LIST, .size = count, .items = values});
  kiln__put_number(out, (double)count);
}

/* Counts the items that are left. With `is_deep`, the items of lists and maps count too. */
static size_t count_items(kiln__reader in, bool is_deep) {
  size_t count = 0;
  for (; kiln__more(&in); count++) {
    kiln__type type = kiln__peek(&in);
    if (is_deep && (type == KILN__LIST || type == KILN__MAP))
      count += count_items(kiln__take_items(&in, type), true);
    else
      kiln__skip(&in);
  }
  return count;
}

static kiln_value from_integer(kiln_type type, int64_t integer) {
  return (kiln_value){.type = type, .integer = integer, .number = (double)integer};
}

/* Lua has one type of number, so a whole number is given to the host as an integer. */
static kiln_value from_number(double number) {
  bool is_whole = number >= -0x1p63 && number < 0x1p63 && (double)(int64_t)number == number;
  bool is_negative_zero = number == 0 && signbit(number);
  if (is_whole && !is_negative_zero) return from_integer(KILN_INTEGER, (int64_t)number);
  return (kiln_value){.type = KILN_NUMBER, .number = number};
}

/* Lua sends only two extensions: "pointer" and "unsigned". */
static kiln_value from_extension(kiln__reader in) {
  uint64_t bits;
  if (kiln__equal(kiln__take_text(&in), "pointer"))
    return (kiln_value){.type = KILN_POINTER, .pointer = kiln__take_address(&in)};
  kiln__take_fixed(&in, &bits, sizeof bits);
  return (kiln_value){.type = KILN_UNSIGNED, .integer = (int64_t)bits, .number = (double)bits};
}

static kiln_value take_value(kiln__reader *in, kiln_value **spare);

static kiln_value from_items(kiln_type type, kiln__reader in, kiln_value **spare) {
  size_t count = count_items(in, false);
  kiln_value *items = *spare;
  *spare += count;
  for (size_t i = 0; i < count; i++) items[i] = take_value(&in, spare);
  return (kiln_value){.type = type, .size = type == KILN_TABLE ? count / 2 : count, .items = items};
}

/* `*spare` is the unused part of the block, in which lists and tables get room for their items. */
static kiln_value take_value(kiln__reader *in, kiln_value **spare) {
  switch (kiln__peek(in)) {
  case KILN__TEXT: {
    kiln__bytes text = kiln__take_bytes(in);
    return (kiln_value){.type = KILN_TEXT, .size = text.size, .text = text.at};
  }
  case KILN__NUMBER:
    return from_number(kiln__take_number(in));
  case KILN__BOOLEAN:
    return from_integer(KILN_BOOLEAN, kiln__take_boolean(in));
  case KILN__INTEGER:
    return from_integer(KILN_INTEGER, kiln__take_integer(in));
  case KILN__LIST:
    return from_items(KILN_LIST, kiln__take_list(in), spare);
  case KILN__MAP:
    return from_items(KILN_TABLE, kiln__take_items(in, KILN__MAP), spare);
  case KILN__EXTENSION:
    return from_extension(kiln__take_items(in, KILN__EXTENSION));
  default:
    kiln__skip(in);
    return (kiln_value){.type = KILN_NIL};
  }
}

/* The block holds all the values, and then a copy of the encoding, into which their texts point. */
kiln_value *kiln__read_value(kiln__bytes encoded) {
  size_t count = count_items(kiln__read(encoded), true) + 1;
  kiln_value *block = malloc(count * sizeof *block + encoded.size);
  if (!block) return NULL;
  char *copy = memcpy(block + count, encoded.at, encoded.size);
  kiln__reader in = kiln__read((kiln__bytes){copy, encoded.size});
  kiln_value *spare = block + 1;
  *block = take_value(&in, &spare);
  return block;
}

kiln_value *kiln__copy_text(kiln__bytes text) {
  struct {
    kiln_value value;
    _Alignas(max_align_t) char text[];
  } *block = malloc(sizeof *block + text.size + 1);
  if (!block) return NULL;
  memcpy(block->text, text.at, text.size);
  block->text[text.size] = '\0';
  block->value = (kiln_value){.type = KILN_TEXT, .size = text.size, .text = block->text};
  return &block->value;
}

const kiln_value *kiln_get(const kiln_value *table, const char *key) {
  static const kiln_value NIL = {.type = KILN_NIL};
  if (!key || !table || table->type != KILN_TABLE) return &NIL;
  size_t size = strlen(key);
  for (size_t i = 0; i < table->size; i++) {
    const kiln_value *pair = &table->items[2 * i];
    if (pair->type == KILN_TEXT && pair->size == size && memcmp(pair->text, key, size) == 0)
      return pair + 1;
  }
  return &NIL;
}
