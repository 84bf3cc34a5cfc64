/* The presence filter follows the index, and nothing depends on its being right. */
#include "test.h"

#include "store/evict.h"

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

static bool is_listed(kiln__digest key) {
  return kiln__presence_has(&store->presence, key);
}

TEST(presence_filter_lists_keys_from_publishing_until_they_go) {
  kiln__entry first = publish(1, "one");
  publish(2, "two");
  assert_true(is_listed(key_of(1)) && !is_listed(key_of(3)));
  kiln__delete_entry(store, first.id);
  assert_true(!is_listed(key_of(1)) && is_listed(key_of(2)));
  assert_true(kiln__prune(store, (kiln__bounds){0, 0}));
  assert_false(is_listed(key_of(2)));
}

TEST(presence_filter_regains_a_key_that_a_lookup_finds) {
  publish(1, "one");
  kiln__presence_remove(&store->presence, key_of(1));
  assert_true(count_entries(1) == 1 && count_entries(2) == 0);
  assert_true(is_listed(key_of(1)) && !is_listed(key_of(2)));
}

TEST(presence_filter_keeps_the_later_of_two_keys_that_meet) {
  kiln__digest early = key_of(1), late = early;
  late.bytes[7] ^= 0x80;
  kiln__presence_add(&store->presence, early);
  kiln__presence_add(&store->presence, late);
  kiln__presence_remove(&store->presence, early);
  assert_true(is_listed(late) && !is_listed(early));
}

TEST(presence_filter_ignores_the_low_bits_of_a_slot) {
  kiln__digest key = key_of(1);
  uint64_t bits, slot;
  memcpy(&bits, &key, sizeof bits);
  off_t place = (off_t)(bits % (1 << 19) * sizeof slot);
  kiln__presence_add(&store->presence, key);
  assert_int_equal(pread(store->presence.fd, &slot, sizeof slot, place), sizeof slot);
  slot |= 0xfedcba987655;
  assert_int_equal(pwrite(store->presence.fd, &slot, sizeof slot, place), sizeof slot);
  assert_true(is_listed(key));
}

TEST(presence_filter_is_not_written_past_a_limit_on_file_size) {
  pid_t child = fork();
  if (child == 0) {
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){0, 0});
    kiln__presence_add(&store->presence, key_of(1));
    _exit(0);
  }
  int status = -1;
  assert_true(waitpid(child, &status, 0) == child && status == 0);
}
