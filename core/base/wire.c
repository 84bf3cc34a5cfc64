/* Writes and reads the items whose grammar is in wire.h. */
#include "base/wire.h"

typedef uint32_t header;

/* A header's low bits are its code. Under the code TAGGED, the payload's first byte is the type. */
enum { CODE_BITS = 2, CODE_MASK = 3, TAGGED = 3 };

static header make_header(kiln__buffer *out, unsigned code, size_t size) {
  if (size > KILN__ITEM_MAX) out->failed = true;
  return (header)(size << CODE_BITS | code);
}

static void put(kiln__buffer *out, kiln__type type, const void *payload, size_t size) {
  bool is_tagged = type >= KILN__NIL;
  header head = make_header(out, is_tagged ? TAGGED : type, size + is_tagged);
  kiln__append(out, &head, sizeof head);
  if (is_tagged) kiln__append(out, &(uint8_t){(uint8_t)type}, 1);
  kiln__append(out, payload, size);
}

void kiln__put_bytes(kiln__buffer *out, kiln__bytes bytes) {
  put(out, KILN__TEXT, bytes.at, bytes.size);
  kiln__append(out, "", 1);
}

void kiln__put_text(kiln__buffer *out, const char *text) {
  kiln__put_bytes(out, kiln__text(text));
}

void kiln__put_number(kiln__buffer *out, double number) {
  put(out, KILN__NUMBER, &number, sizeof number);
}

void kiln__put_nil(kiln__buffer *out) {
  put(out, KILN__NIL, NULL, 0);
}

void kiln__put_boolean(kiln__buffer *out, bool boolean) {
  put(out, KILN__BOOLEAN, &(uint8_t){boolean}, 1);
}

void kiln__put_integer(kiln__buffer *out, int64_t integer) {
  put(out, KILN__INTEGER, &integer, sizeof integer);
}

void kiln__put_list(kiln__buffer *out, kiln__reader items) {
  put(out, KILN__LIST, items.at, kiln__rest(items).size);
}

size_t kiln__open_items(kiln__buffer *out, kiln__type type) {
  size_t start = out->size;
  put(out, type, NULL, 0);
  return start;
}

size_t kiln__open_list(kiln__buffer *out) {
  return kiln__open_items(out, KILN__LIST);
}

void kiln__close_list(kiln__buffer *out, size_t start) {
  kiln__close_list_with_gaps(out, start, 0);
}

size_t kiln__open_text(kiln__buffer *out) {
  return kiln__open_items(out, KILN__TEXT);
}

void kiln__close_text(kiln__buffer *out, size_t start) {
  kiln__close_list(out, start);
  kiln__append(out, "", 1);
}

size_t kiln__put_gap(kiln__buffer *out, size_t size) {
  header head = make_header(out, KILN__TEXT, size);
  kiln__append(out, &head, sizeof head);
  size_t offset = out->size;
  kiln__append(out, "", 1);
  return offset;
}

void kiln__close_list_with_gaps(kiln__buffer *out, size_t start, size_t missing) {
  header head;
  if (out->failed) return;
  memcpy(&head, out->at + start, sizeof head);
  head = make_header(out, head & CODE_MASK, out->size + missing - start - sizeof head);
  memcpy(out->at + start, &head, sizeof head);
}

/* Removes the type's byte from a tagged payload, checks the rest, and returns the type. */
static kiln__type untag(kiln__bytes *payload) {
  if (payload->size == 0) return KILN__NOTHING;
  uint8_t tag = (uint8_t)payload->at[0];
  payload->at++;
  payload->size--;
  switch (tag) {
  case KILN__NIL:
    return payload->size == 0 ? KILN__NIL : KILN__NOTHING;
  case KILN__BOOLEAN:
    return payload->size == 1 && (uint8_t)payload->at[0] <= 1 ? KILN__BOOLEAN : KILN__NOTHING;
  case KILN__INTEGER:
    return payload->size == sizeof(int64_t) ? KILN__INTEGER : KILN__NOTHING;
  case KILN__MAP:
  case KILN__EXTENSION:
    return (kiln__type)tag;
  default:
    return KILN__NOTHING;
  }
}

/* Finds the next item's payload, and returns its type. */
static kiln__type next_item(const kiln__reader *in, kiln__bytes *payload) {
  header head;
  size_t left = kiln__rest(*in).size;
  if (left < sizeof head) return KILN__NOTHING;
  memcpy(&head, in->at, sizeof head);
  unsigned code = head & CODE_MASK;
  *payload = (kiln__bytes){in->at + sizeof head, head >> CODE_BITS};
  if (payload->size + (code == KILN__TEXT) > left - sizeof head) return KILN__NOTHING;
  if (code == KILN__TEXT && payload->at[payload->size] != '\0') return KILN__NOTHING;
  if (code == KILN__NUMBER && payload->size != sizeof(double)) return KILN__NOTHING;
  return code == TAGGED ? untag(payload) : (kiln__type)code;
}

kiln__type kiln__peek(const kiln__reader *in) {
  kiln__bytes payload;
  return next_item(in, &payload);
}

static void mark_bad(kiln__reader *in) {
  in->bad = true;
  in->at = in->end;
}

/* Takes an item of the given type, and returns its payload. */
static kiln__bytes take(kiln__reader *in, kiln__type type) {
  kiln__bytes payload = {"", 0};
  if (next_item(in, &payload) != type) {
    mark_bad(in);
    return kiln__text("");
  }
  in->at = payload.at + payload.size + (type == KILN__TEXT);
  return payload;
}

void kiln__skip(kiln__reader *in) {
  kiln__type type = kiln__peek(in);
  if (type == KILN__NOTHING)
    mark_bad(in);
  else
    take(in, type);
}

kiln__bytes kiln__take_bytes(kiln__reader *in) {
  return take(in, KILN__TEXT);
}

const char *kiln__take_text(kiln__reader *in) {
  return take(in, KILN__TEXT).at;
}

void kiln__take_fixed(kiln__reader *in, void *value, size_t size) {
  kiln__bytes payload = take(in, KILN__TEXT);
  if (payload.size == size) {
    memcpy(value, payload.at, size);
  } else {
    memset(value, 0, size);
    mark_bad(in);
  }
}

double kiln__take_number(kiln__reader *in) {
  double number = 0;
  kiln__bytes payload = take(in, KILN__NUMBER);
  memcpy(&number, payload.at, payload.size);
  return number;
}

uint64_t kiln__take_count(kiln__reader *in) {
  double number = kiln__take_number(in);
  if (number >= 0 && number <= 0x1p53) return (uint64_t)number;
  mark_bad(in);
  return 0;
}

bool kiln__take_boolean(kiln__reader *in) {
  return take(in, KILN__BOOLEAN).at[0] != 0;
}

int64_t kiln__take_integer(kiln__reader *in) {
  int64_t integer = 0;
  kiln__bytes payload = take(in, KILN__INTEGER);
  memcpy(&integer, payload.at, payload.size);
  return integer;
}

kiln__reader kiln__take_items(kiln__reader *in, kiln__type type) {
  kiln__reader items = kiln__read(take(in, type));
  items.bad = in->bad;
  return items;
}

kiln__reader kiln__take_list(kiln__reader *in) {
  return kiln__take_items(in, KILN__LIST);
}
