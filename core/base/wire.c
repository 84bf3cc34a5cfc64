#include "base/wire.h"

typedef uint32_t header;

static header make_header(kiln__buffer *out, kiln__type type, size_t size) {
  if (size > KILN__ITEM_MAX) out->failed = true;
  return (header)(size << 2 | type);
}

static void put(kiln__buffer *out, kiln__type type, const void *payload, size_t size) {
  header head = make_header(out, type, size);
  kiln__append(out, &head, sizeof head);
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

void kiln__put_list(kiln__buffer *out, kiln__reader items) {
  put(out, KILN__LIST, items.at, kiln__rest(items).size);
}

size_t kiln__open_list(kiln__buffer *out) {
  size_t start = out->size;
  put(out, KILN__LIST, NULL, 0);
  return start;
}

void kiln__close_list(kiln__buffer *out, size_t start) {
  if (out->failed) return;
  header head = make_header(out, KILN__LIST, out->size - start - sizeof head);
  memcpy(out->at + start, &head, sizeof head);
}

static kiln__type next_item(const kiln__reader *in, kiln__bytes *payload) {
  header head;
  size_t left = kiln__rest(*in).size;
  if (left < sizeof head) return KILN__NOTHING;
  memcpy(&head, in->at, sizeof head);
  kiln__type type = head & 3;
  *payload = (kiln__bytes){in->at + sizeof head, head >> 2};
  if (payload->size + (type == KILN__TEXT) > left - sizeof head) return KILN__NOTHING;
  if (type == KILN__TEXT && payload->at[payload->size] != '\0') return KILN__NOTHING;
  if (type == KILN__NUMBER && payload->size != sizeof(double)) return KILN__NOTHING;
  return type;
}

kiln__type kiln__peek(const kiln__reader *in) {
  kiln__bytes payload;
  return next_item(in, &payload);
}

static void spoil(kiln__reader *in) {
  in->bad = true;
  in->at = in->end;
}

static kiln__bytes take(kiln__reader *in, kiln__type type) {
  kiln__bytes payload = {"", 0};
  if (next_item(in, &payload) != type) {
    spoil(in);
    return kiln__text("");
  }
  in->at = payload.at + payload.size + (type == KILN__TEXT);
  return payload;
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
    spoil(in);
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
  spoil(in);
  return 0;
}

kiln__reader kiln__take_list(kiln__reader *in) {
  kiln__reader items = kiln__read(take(in, KILN__LIST));
  items.bad = in->bad;
  return items;
}
