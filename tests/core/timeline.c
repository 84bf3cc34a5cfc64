/* Tests which builds the timeline lists and in what order, and that it shrinks with the store. */
#include "test.h"

#include "store/evict.h"
#include "store/timeline.h"

static void list(int key, const char *backend, const char *name) {
  kiln__entry entry = publish(key, "text");
  entry.backend = backend;
  entry.name = name;
  entry.created = key;
  assert_true(kiln__begin(store, KILN__WRITE));
  kiln__timeline_add(&store->index, &entry);
  assert_true(kiln__end(store));
}

/* `expected` has one digit for each key. */
static void assert_neighbours(const char *name, double before, size_t limit, const char *expected) {
  kiln__buffer keys = {0};
  kiln__neighbours(store, &(kiln__entry){.backend = "a", .name = name, .created = before}, limit,
                   &keys);
  kiln__reader in = kiln__read(kiln__view(&keys));
  for (; *expected; expected++)
    assert_true(kiln__same(kiln__take_digest(&in), key_of(*expected - '0')));
  assert_false(in.bad || kiln__more(&in));
  kiln__buffer_free(&keys);
}

TEST(timeline_gives_a_backends_latest_builds_up_to_a_limit) {
  for (int key = 1; key <= 8; key++) list(key, key == 7 ? "b" : "a", key % 2 ? "odd" : "");
  assert_neighbours("", 100, 3, "865");
  assert_neighbours("", 4.5, 100, "4321");
  assert_neighbours("odd", 100, 100, "531");
  assert_true(kiln__prune(store, (kiln__bounds){0, 0}));
  assert_neighbours("", 100, 100, "");
}

TEST(timeline_fills_a_shortfall_with_keys_that_have_summaries) {
  list(1, "a", "");
  assert_true(kiln__store_put(store, KILN__SUMMARIES, key_of(2), kiln__text("summary")));
  assert_neighbours("", 100, 2, "12");
  assert_neighbours("", 100, 1, "1");
}
