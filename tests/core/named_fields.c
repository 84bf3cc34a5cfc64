/* Tests messages with named fields, and the reply that is built on them. */
#include "test.h"

#include "base/named_fields.h"
#include "runner/messages.h"

static void put_example(kiln__buffer *out) {
  size_t start = kiln__open_message(out);
  kiln__put_text(kiln__put_field(out, "kind"), "count");
  kiln__put_list(kiln__put_field(out, "list"), kiln__read(kiln__text("")));
  kiln__put_boolean(kiln__put_field(out, "on"), true);
  kiln__put_boolean(kiln__put_field(out, "off"), false);
  kiln__put_number(kiln__put_field(out, "count"), 3);
  kiln__close_list(out, start);
}

TEST(named_fields_are_read_in_any_order_and_never_mistaken_for_values) {
  kiln__buffer message = {0};
  put_example(&message);
  kiln__fields in = kiln__read_fields(kiln__view(&message));
  assert_int_equal(kiln__take_count(kiln__field(&in, "count")), 3);
  assert_false(kiln__flag(&in, "off"));
  assert_true(kiln__flag(&in, "on"));
  assert_false(kiln__flag(&in, "absent"));
  assert_string_equal(kiln__take_text(kiln__field(&in, "kind")), "count");
  assert_false(in.cursor.bad);
  kiln__buffer_free(&message);
}

TEST(named_fields_remember_that_a_required_field_was_missing) {
  kiln__buffer message = {0};
  put_example(&message);
  kiln__fields in = kiln__read_fields(kiln__view(&message));
  assert_string_equal(kiln__take_text(kiln__field(&in, "absent")), "");
  assert_int_equal(kiln__take_count(kiln__field(&in, "count")), 3);
  assert_true(in.cursor.bad);
  kiln__buffer_free(&message);
}

TEST(a_reply_that_is_cut_short_anywhere_is_rejected) {
  kiln__buffer message = {0};
  kiln__reply reply = {.record = kiln__text("record"), .compiled = true, .untraceable = true};
  kiln__reply_write(&message, &reply);
  for (size_t size = 0; size < message.size; size++)
    assert_false(kiln__reply_read((kiln__bytes){message.at, size}, &reply));
  assert_true(kiln__reply_read(kiln__view(&message), &reply));
  assert_true(reply.compiled && reply.untraceable);
  kiln__buffer_free(&message);
}
