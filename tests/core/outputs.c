/* Outputs are read once, and again whenever they could have changed. */
#include "test.h"

#include "base/clock.h"
#include "store/outputs.h"

#include <sys/inotify.h>
#include <unistd.h>

static void let_settle(void) {
  kiln__sleep(0.1);
}

static bool stand(const kiln__store *within, const kiln__entry *entry) {
  return kiln__outputs_stand(within, entry, 0);
}

/* Fails unless they stand. */
static bool is_read_by(bool check(const kiln__store *, const kiln__entry *), kiln__entry *entry) {
  char events[256];
  int watcher = inotify_init1(IN_NONBLOCK);
  assert_true(inotify_add_watch(watcher, output_of(entry), IN_ACCESS) >= 0);
  assert_true(check(store, entry));
  bool was_read = read(watcher, events, sizeof events) > 0;
  close(watcher);
  return was_read;
}

TEST(outputs_are_read_once_in_each_boot) {
  kiln__entry entry = publish(1, "one");
  let_settle();
  assert_true(is_read_by(stand, &entry));
  assert_false(is_read_by(stand, &entry));
  assert_true(is_read_by(kiln__outputs_match, &entry));
  store->boot[0] = '!';
  assert_true(is_read_by(stand, &entry));
}

TEST(outputs_are_read_every_time_where_the_boot_is_hidden) {
  kiln__entry entry = publish(1, "one");
  memset(store->boot, 0, sizeof store->boot);
  let_settle();
  assert_true(stand(store, &entry) && is_read_by(stand, &entry));
}

TEST(outputs_that_change_lose_their_receipt) {
  kiln__entry entry = publish(1, "one");
  let_settle();
  assert_true(stand(store, &entry) && chmod(output_of(&entry), 0600) == 0);
  write_text(output_of(&entry), "two");
  assert_false(stand(store, &entry));
  let_settle();
  assert_false(stand(store, &entry) || stand(store, &entry));
}

TEST(outputs_that_are_folders_answer_for_what_is_deep_in_them) {
  kiln__entry entry = publish(1, "one");
  kiln__path inner;
  kiln__join(inner, output_of(&entry), "deep/file");
  assert_true(kiln__remove_tree(output_of(&entry)));
  write_text(inner, "one");
  let_settle();
  int64_t before = kiln__clock(CLOCK_REALTIME_COARSE);
  assert_true(kiln__outputs_predate(store, &entry, before));
  write_text(inner, "two");
  assert_false(kiln__outputs_predate(store, &entry, before));
}
