/* Tests entries: their records, publishing, eviction and pins. */
#include "test.h"

#include "store/evict.h"
#include "store/outputs.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

static const kiln__bounds NOTHING = {0, 0};

static void set_used(kiln__entry entry, time_t second) {
  kiln__path folder;
  struct timespec times[] = {{second, 0}, {second, 0}};
  assert_int_equal(utimensat(AT_FDCWD, kiln__entry_folder(store, entry.id, folder), times, 0), 0);
}

static kiln__totals totals(void) {
  kiln__totals counted;
  assert_true(kiln__read_totals(store, &counted));
  return counted;
}

static void damage(const kiln__entry *entry) {
  assert_int_equal(unlink(output_of(entry)), 0);
  write_text(output_of(entry), "damaged");
}

TEST(entry_record_round_trips_and_every_truncation_is_rejected) {
  kiln__entry entry = publish(1, "one"), read;
  kiln__buffer record = {0}, again = {0};
  entry.status = KILN__STEP_FAILED;
  entry.log = kiln__text("words");
  kiln__entry_write(&record, &entry);
  for (size_t size = 0; size < record.size; size++)
    assert_false(kiln__entry_read((kiln__bytes){record.at, size}, &read));
  assert_true(kiln__entry_read(kiln__view(&record), &read));
  assert_int_equal(read.status, KILN__STEP_FAILED);
  assert_bytes(read.log, "words");
  kiln__entry_write(&again, &read);
  assert_memory_equal(record.at, again.at, record.size);
  kiln__buffer_free(&record);
  kiln__buffer_free(&again);
}

TEST(publishing_twice_leaves_one_read_only_entry) {
  struct stat info = {0};
  assert_true(kiln__prune(store, KILN__UNBOUNDED));
  publish(1, "one");
  kiln__entry entry = publish(1, "one");
  assert_true(kiln__outputs_match(store, &entry) && stat(output_of(&entry), &info) == 0);
  assert_int_equal(info.st_mode & 0222, 0);
  assert_true(count_entries(1) == 1 && count_entries(2) == 0);
  assert_true(totals().entries == 1 && totals().bytes == entry.bytes);
}

TEST(publishing_replaces_a_damaged_entry) {
  kiln__entry entry = publish(1, "one");
  assert_true(kiln__prune(store, KILN__UNBOUNDED));
  damage(&entry);
  assert_false(kiln__outputs_match(store, &entry));
  kiln__invalidate(store, entry.id);
  assert_true(count_entries(1) == 0 && totals().entries == 0 && totals().bytes == 0);
  publish(1, "one");
  assert_true(kiln__outputs_match(store, &entry));
  assert_true(count_entries(1) == 1 && totals().entries == 1);
}

TEST(a_key_keeps_its_sixteen_latest_entries) {
  kiln__entry oldest = publish(1, "oldest");
  set_used(oldest, 1);
  for (char text[] = "a"; text[0] < 'a' + 16; text[0]++) publish(1, text);
  publish(1, "p");
  assert_int_equal(count_entries(1), 16);
  assert_true(exists(output_of(&oldest))); /* Someone may be using it. */
  assert_true(kiln__prune(store, (kiln__bounds){UINT64_MAX, 16}));
  assert_true(!exists(output_of(&oldest)) && count_entries(1) == 16);
}

TEST(eviction_takes_the_least_recently_used) {
  kiln__entry entries[4];
  for (int i = 0; i < 4; i++) set_used(entries[i] = publish(i, "same"), 100 + i);
  kiln__entry_touch(store, entries[0].id);
  assert_true(kiln__prune(store, (kiln__bounds){3 * entries[0].bytes, UINT64_MAX}));
  for (int i = 0; i < 4; i++) assert_int_equal(count_entries(i), i != 1);
  assert_true(kiln__prune(store, (kiln__bounds){UINT64_MAX, 1}));
  for (int i = 0; i < 4; i++) assert_int_equal(exists(output_of(&entries[i])), i == 0);
}

TEST(eviction_keeps_the_store_within_bounds) {
  for (int i = 0; i < 60; i++) {
    publish(i, "same");
    kiln__keep_within(store, (kiln__bounds){UINT64_MAX, 20});
    assert_in_range(count_in("cache/v1/objects"), i < 18 ? i + 1 : 18, 20);
    assert_int_equal(totals().entries, count_in("cache/v1/objects"));
  }
}

static bool has_manifest(const kiln__entry *entry) {
  kiln__bytes manifest;
  assert_true(kiln__begin(store, KILN__READ));
  bool found = kiln__get(&store->index, KILN__MANIFESTS, kiln__raw(&entry->id.variant), &manifest);
  return kiln__end(store) && found;
}

TEST(pruning_drops_what_nothing_accounts_for) {
  kiln__path folder;
  kiln__entry kept = publish(1, "one"), gone = publish(2, "two");
  assert_true(kiln__remove_tree(kiln__entry_folder(store, gone.id, folder)));
  kiln__entry_id stray = {key_of(3), key_of(4)};
  assert_true(kiln__store_mkdir(store, kiln__entry_folder(store, stray, folder)));
  assert_true(kiln__prune(store, KILN__UNBOUNDED));
  assert_true(count_in("cache/v1/objects") == 1 && count_entries(2) == 0);
  assert_true(has_manifest(&kept) && !has_manifest(&gone));
}

TEST(pins_spare_a_key_until_the_last_is_released) {
  kiln__store other;
  open_again(&other);
  publish(1, "one");
  publish(2, "two");
  size_t first = kiln__pin(&other, key_of(1)), second = kiln__pin(&other, key_of(1));
  kiln__unpin(&other, first);
  assert_true(kiln__prune(store, NOTHING) && count_entries(1) == 1 && count_entries(2) == 0);
  kiln__unpin(&other, second);
  assert_true(kiln__prune(store, NOTHING) && count_entries(1) == 0);
  kiln__store_close(&other);
}

TEST(pins_outlast_the_deletion_of_the_liveness_file) {
  publish(1, "one");
  kiln__pin(store, key_of(1));
  assert_true(kiln__remove_tree("cache/v1/live"));
  assert_true(kiln__prune(store, NOTHING) && count_entries(1) == 1);
  assert_int_equal(count_in("cache/v1/live"), 1);
}

TEST(pins_and_scratch_die_with_their_process) {
  kiln__path scratch;
  publish(1, "one");
  pid_t child = fork();
  if (child == 0) _exit(kiln__pin(store, key_of(1)) != 0 || !kiln__scratch(store, scratch));
  assert_int_equal(waitpid(child, NULL, 0), child);
  write_text("cache/v1/live/0123456789abcdef0123456789abcdef.d/file", "");
  assert_true(kiln__prune(store, NOTHING) && count_entries(1) == 0);
  assert_int_equal(count_in("cache/v1/live"), 5);
  kiln__store_recover(store);
  assert_true(count_in("cache/v1/live") == 2 && store->repairs == 0);
}

enum { MANY = 700 }; /* This many entries make a pass take several transactions. */

TEST(pruning_many_entries_keeps_the_latest_and_their_manifests) {
  kiln__entry last;
  for (int i = 0; i < MANY; i++) {
    kiln__path text;
    set_used(last = publish(i, kiln__format(text, "%d", i)), 100 + i);
  }
  assert_true(kiln__prune(store, (kiln__bounds){UINT64_MAX, 300}));
  for (int i = 0; i < MANY; i++) assert_int_equal(count_entries(i), i >= MANY - 300);
  assert_true(totals().entries == 300 && count_in("cache/v1/objects") == 300 &&
              has_manifest(&last));
}

TEST(pruning_spares_entries_that_are_published_meanwhile) {
  for (int i = 0; i < MANY; i++) publish(i, "old");
  assert_true(kiln__prune(store, KILN__UNBOUNDED));
  pid_t pruner = fork();
  while (pruner == 0 && !exists("stop")) kiln__prune(store, KILN__UNBOUNDED);
  if (pruner == 0) _exit(0);
  kiln__entry added[200];
  for (size_t i = 0; i < KILN__COUNT(added); i++) {
    kiln__path text;
    kiln__pin(store, key_of(MANY + (int)i));
    added[i] = publish(MANY + (int)i, kiln__format(text, "%zu", i));
  }
  write_text("stop", "");
  assert_int_equal(waitpid(pruner, NULL, 0), pruner);
  for (size_t i = 0; i < KILN__COUNT(added); i++)
    assert_true(has_manifest(&added[i]) && kiln__outputs_match(store, &added[i]));
  assert_int_equal(totals().entries, MANY + KILN__COUNT(added));
}
