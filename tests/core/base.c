/* The wire encoding, buffers and maps. */
#include "test.h"

#include <math.h>
#include <stdlib.h>

static void put_sample(kiln__buffer *out) {
  kiln__put_bytes(out, (kiln__bytes){"a\0b", 3});
  size_t list = kiln__open_list(out);
  kiln__put_number(out, -1.5);
  kiln__put_text(out, "");
  kiln__close_list(out, list);
}

TEST(wire_gives_back_what_was_put) {
  kiln__buffer out = {0};
  put_sample(&out);
  kiln__reader in = kiln__read(kiln__view(&out));
  kiln__bytes text = kiln__take_bytes(&in);
  assert_int_equal(text.size, 3);
  assert_memory_equal(text.at, "a\0b", 4);
  assert_int_equal(kiln__peek(&in), KILN__LIST);
  kiln__reader list = kiln__take_list(&in);
  assert_true(kiln__take_number(&list) == -1.5);
  assert_string_equal(kiln__take_text(&list), "");
  assert_false(in.bad || list.bad || kiln__more(&in) || kiln__more(&list));
  kiln__buffer_free(&out);
}

TEST(wire_refuses_every_truncation) {
  kiln__buffer out = {0};
  put_sample(&out);
  for (size_t size = 0; size < out.size; size++) {
    kiln__reader in = kiln__read((kiln__bytes){out.at, size});
    kiln__take_bytes(&in);
    assert_true(kiln__take_list(&in).bad);
    assert_false(kiln__more(&in));
  }
  kiln__buffer_free(&out);
}

TEST(wire_refuses_a_wrong_type_size_or_ending) {
  kiln__buffer out = {0};
  uint16_t fixed = 1;
  put_sample(&out);
  kiln__reader number = kiln__read(kiln__view(&out)), sized = number, unended = number;
  assert_true(kiln__take_number(&number) == 0 && number.bad);
  kiln__take_fixed(&sized, &fixed, sizeof fixed);
  assert_true(fixed == 0 && sized.bad);
  out.at[sizeof(uint32_t) + 3] = 'c';
  assert_string_equal(kiln__take_text(&unended), "");
  assert_true(unended.bad);
  kiln__buffer_free(&out);
}

TEST(wire_writes_each_tagged_type_as_its_grammar_says) {
  static const char EXPECTED[] = "\x7b\0\0\0\6"
                                 "\7\0\0\0\3"
                                 "\x0b\0\0\0\4\1"
                                 "\x27\0\0\0\5\xfe\xff\xff\xff\xff\xff\xff\xff"
                                 "\7\0\0\0\7";
  kiln__buffer out = {0};
  size_t map = kiln__open_items(&out, KILN__MAP);
  kiln__put_nil(&out);
  kiln__put_boolean(&out, true);
  kiln__put_integer(&out, -2);
  kiln__close_list(&out, kiln__open_items(&out, KILN__EXTENSION));
  kiln__close_list(&out, map);
  assert_int_equal(out.size, sizeof EXPECTED - 1);
  assert_memory_equal(out.at, EXPECTED, out.size);

  kiln__reader in = kiln__read(kiln__view(&out));
  kiln__reader items = kiln__take_items(&in, KILN__MAP);
  assert_int_equal(kiln__peek(&items), KILN__NIL);
  kiln__skip(&items);
  assert_true(kiln__take_boolean(&items));
  assert_int_equal(kiln__take_integer(&items), -2);
  assert_false(kiln__take_items(&items, KILN__EXTENSION).bad);
  assert_false(items.bad || kiln__more(&items) || kiln__more(&in));
  kiln__buffer_free(&out);
}

TEST(wire_refuses_a_malformed_tagged_item) {
  const kiln__bytes items[] = {
      {"\3\0\0\0", 4},       /* It has no type. */
      {"\7\0\0\0\1", 5},     /* A list has a code of its own. */
      {"\7\0\0\0\x08", 5},   /* There is no such type. */
      {"\x0b\0\0\0\3\0", 6}, /* A nil has no body. */
      {"\x0b\0\0\0\4\2", 6}, /* A boolean is 0 or 1. */
      {"\x0b\0\0\0\5\1", 6}, /* An integer has eight bytes. */
  };
  for (size_t i = 0; i < KILN__COUNT(items); i++) {
    kiln__reader in = kiln__read(items[i]);
    assert_int_equal(kiln__peek(&in), KILN__NOTHING);
    kiln__skip(&in);
    assert_true(in.bad);
  }
}

TEST(wire_counts_are_in_range) {
  const double numbers[] = {0, 0x1p53, -1, 0x1p54, NAN, INFINITY};
  for (size_t i = 0; i < KILN__COUNT(numbers); i++) {
    kiln__buffer out = {0};
    kiln__put_number(&out, numbers[i]);
    kiln__reader in = kiln__read(kiln__view(&out));
    assert_int_equal(kiln__take_count(&in), i == 1 ? 1ULL << 53 : 0);
    assert_int_equal(in.bad, i > 1);
    kiln__buffer_free(&out);
  }
}

TEST(wire_fails_an_item_over_the_limit_for_good) {
  kiln__buffer out = {0};
  kiln__put_bytes(&out, (kiln__bytes){"", (size_t)KILN__ITEM_MAX + 1});
  kiln__put_text(&out, "more");
  assert_true(out.failed);
  assert_int_equal(out.size, 0);
}

TEST(buffer_keeps_what_is_not_consumed) {
  kiln__buffer buffer = {0};
  for (int i = 0; i < 1000; i++) kiln__append(&buffer, "abc", 3);
  kiln__consume(&buffer, 2996);
  assert_bytes(kiln__view(&buffer), "cabc");
  kiln__buffer_free(&buffer);
}

TEST(map_values_stay_put_as_it_grows) {
  kiln__map map = {0};
  int *values[5000];
  assert_null(kiln__map_find(&map, kiln__text("")));
  for (int i = 0; i < 5000; i++) {
    values[i] = kiln__map_add(&map, (kiln__bytes){(char *)&i, sizeof i}, sizeof i);
    assert_int_equal(*values[i], 0);
    *values[i] = i;
  }
  for (int i = 0; i < 5000; i++) {
    kiln__bytes key = {(char *)&i, sizeof i};
    assert_ptr_equal(kiln__map_find(&map, key), values[i]);
    assert_int_equal(*(int *)kiln__map_add(&map, key, sizeof i), i);
  }
  assert_int_equal(map.count, 5000);
  kiln__map_free(&map);
}

TEST(map_takes_values_of_any_size) {
  kiln__map map = {0};
  for (size_t size = 1; size < 1 << 20; size *= 3) {
    kiln__bytes key = {(char *)&size, sizeof size};
    char *value = kiln__map_add(&map, key, size);
    assert_int_equal((uintptr_t)value % _Alignof(max_align_t), 0);
    assert_int_equal(value[0] | value[size - 1], 0);
    memset(value, 1, size);
    assert_ptr_equal(kiln__map_find(&map, key), value);
  }
  kiln__map_free(&map);
}

TEST(map_sorts_by_bytes) {
  const char *const keys[] = {"", "B", "a", "ab", "\xff"};
  kiln__map map = {0};
  for (size_t i = KILN__COUNT(keys); i--;) kiln__map_add(&map, kiln__text(keys[i]), 0);
  void **sorted = kiln__map_sorted(&map);
  for (size_t i = 0; i < KILN__COUNT(keys); i++)
    assert_string_equal(kiln__map_key(sorted[i]).at, keys[i]);
  assert_null(sorted[KILN__COUNT(keys)]);
  free(sorted);
  kiln__map_free(&map);
}
