/* Tests the index: its records, its lock, and its recovery from damage. */
#include "test.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

static const char INDEX[] = "cache/v1/index";

static bool put(kiln__store *into, int key, const char *value) {
  kiln__digest name = key_of(key);
  if (!kiln__begin(into, KILN__WRITE)) return false;
  kiln__put(&into->index, KILN__BLOBS, kiln__raw(&name), kiln__text(value));
  return kiln__end(into);
}

static bool has(kiln__store *in, int key, const char *expected) {
  kiln__digest name = key_of(key);
  kiln__bytes value;
  if (!kiln__begin(in, KILN__READ)) return false;
  bool found = kiln__get(&in->index, KILN__BLOBS, kiln__raw(&name), &value) &&
               value.size == strlen(expected) && memcmp(value.at, expected, value.size) == 0;
  return kiln__end(in) && found;
}

static void overwrite(size_t at, const void *data, size_t size) {
  int fd = open(INDEX, O_WRONLY);
  assert_int_equal(pwrite(fd, data, size, (off_t)at), size);
  close(fd);
}

static void assert_recovers(void) {
  assert_true(put(store, 9, "after") && has(store, 9, "after"));
  assert_int_equal(store->repairs, 1);
}

static int status_of(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

TEST(index_is_shared_by_two_opens) {
  kiln__store other;
  open_again(&other);
  assert_false(has(&other, 1, "one"));
  assert_true(put(store, 1, "one") && has(&other, 1, "one"));
  assert_true(put(&other, 1, "") && has(store, 1, ""));
  assert_int_equal(store->repairs + other.repairs, 0);
  kiln__store_close(&other);
}

static bool list_and_drop(void *seen, kiln__bytes key, kiln__bytes value) {
  kiln__append(seen, key.at, key.size);
  return value.size > 0;
}

TEST(index_scans_one_prefix_of_one_table) {
  const char *const keys[] = {"a1", "b1", "b2", "b3", "b4", "c1"};
  kiln__buffer seen = {0};
  assert_true(kiln__begin(store, KILN__WRITE));
  for (size_t i = 0; i < KILN__COUNT(keys); i++)
    kiln__put(&store->index, KILN__MANIFESTS, kiln__text(keys[i]),
              kiln__text(i == 3 ? "keep" : ""));
  kiln__put(&store->index, KILN__BLOBS, kiln__text("b5"), kiln__text(""));
  kiln__scan(&store->index, KILN__MANIFESTS, kiln__text("b"), list_and_drop, &seen);
  kiln__scan(&store->index, KILN__MANIFESTS, kiln__text(""), list_and_drop, &seen);
  assert_true(kiln__end(store));
  assert_bytes(kiln__view(&seen), "b1b2b3b4a1b3c1");
  kiln__buffer_free(&seen);
}

TEST(index_lock_admits_readers_or_one_writer) {
  assert_true(put(store, 1, "one") && kiln__begin(store, KILN__READ));
  int reader = kiln__index_lock(store->root, KILN__READ, 0);
  assert_true(reader >= 0);
  kiln__index_unlock(reader);
  assert_int_equal(kiln__index_lock(store->root, KILN__WRITE, 0), -1);
  assert_true(kiln__end(store) && kiln__begin(store, KILN__WRITE));
  assert_int_equal(kiln__index_lock(store->root, KILN__READ, 0), -1);
  assert_true(kiln__end(store));
}

TEST(index_is_read_past_a_stopped_writer_and_the_next_writer_waits) {
  kiln__store other;
  open_again(&other);
  assert_true(put(store, 1, "one") && kiln__begin(store, KILN__WRITE));
  assert_true(has(&other, 1, "one") && kiln__begin(&other, KILN__READ) && kiln__end(store));
  assert_int_equal(kiln__index_lock(store->root, KILN__WRITE, 0), -1);
  assert_true(kiln__end(&other) && put(store, 1, "two"));
  kiln__store_close(&other);
}

TEST(index_drops_only_the_record_that_fails_its_checksum) {
  kiln__buffer file = {0};
  assert_true(put(store, 1, "sound") && put(store, 2, "doomed") && kiln__read_file(INDEX, &file));
  const char *start = kiln__view(&file).at;
  overwrite((size_t)((char *)memmem(start, file.size, "doomed", 6) - start), "b", 1);
  assert_false(has(store, 2, "boomed"));
  assert_true(has(store, 1, "sound"));
  assert_recovers();
  kiln__buffer_free(&file);
}

TEST(index_is_salvaged_on_both_sides_of_a_ruined_page) {
  static const char ZEROS[64];
  kiln__buffer file = {0};
  size_t page = (size_t)getpagesize(), kept = 0;
  for (int i = 100; i < 5100; i++) assert_true(put(store, i, i == 100 ? "doomed" : "sound"));
  assert_true(kiln__read_file(INDEX, &file));
  for (size_t at = 0; at < file.size; at += page)
    if (memmem(file.at + at, page, "doomed", 6)) overwrite(at, ZEROS, sizeof ZEROS);
  kiln__store_repair(store);
  for (int i = 100; i < 5100; i++) kept += has(store, i, "sound");
  assert_in_range(kept, 4480 - page / 32, 4998); /* It loses the page and a batch on each side. */
  kiln__buffer_free(&file);
}

TEST(index_survives_truncation_while_it_is_mapped) {
  const off_t page = getpagesize(), sizes[] = {0, 100, page, 2 * page, 2 * page + 100};
  for (size_t i = 0; i < KILN__COUNT(sizes); i++) {
    store->repairs = 0;
    assert_true(put(store, 1, "one"));
    assert_int_equal(truncate(INDEX, sizes[i]), 0);
    assert_false(has(store, 1, "one"));
    assert_recovers();
  }
}

/* Overwrites a field in both of LMDB's meta pages, which are a page apart. */
static void damage_headers(size_t offset, uint64_t value, size_t size) {
  assert_true(put(store, 1, "one"));
  kiln__index_close(&store->index);
  overwrite(offset, &value, size);
  overwrite(offset + (size_t)getpagesize(), &value, size);
  assert_recovers();
}

TEST(index_survives_a_wrong_magic_number) {
  damage_headers(16, 0, 4);
}

TEST(index_survives_flags_that_reorder_its_keys) {
  damage_headers(92, MDB_REVERSEKEY, 2);
}

TEST(index_survives_a_page_count_too_large_to_map) {
  damage_headers(136, 1ULL << 48, 8);
}

TEST(index_is_made_again_when_the_cache_is_deleted) {
  assert_true(put(store, 1, "one") && kiln__remove_tree("cache"));
  assert_false(has(store, 1, "one"));
  assert_true(put(store, 2, "two") && has(store, 2, "two"));
}

TEST(index_is_not_used_once_an_untrusted_cache_has_replaced_it) {
  assert_true(put(store, 1, "one") && kiln__copy_tree("cache", "copy"));
  assert_true(kiln__remove_tree("cache") && kiln__copy_tree("copy", "cache"));
  assert_int_equal(chmod("cache", 0777), 0);
  assert_false(has(store, 1, "one") || has(store, 1, "one") || put(store, 2, "two"));
}

TEST(index_is_repaired_after_a_process_dies_inside_it) {
  assert_true(put(store, 1, "one"));
  pid_t child = fork();
  if (child == 0) _exit(!kiln__begin(store, KILN__WRITE));
  assert_int_equal(status_of(child), 0);
  kiln__store_recover(store);
  kiln__store_recover(store);
  assert_true(has(store, 1, "one"));
  assert_recovers();
}

TEST(index_is_rebuilt_quietly_after_a_reboot) {
  struct stat before, after;
  assert_true(put(store, 1, "one"));
  assert_int_equal(symlink("boot-earlier", "cache/v1/boot") | stat(INDEX, &before), 0);
  kiln__store_recover(store);
  assert_int_equal(stat(INDEX, &after), 0);
  assert_true(before.st_ino != after.st_ino && has(store, 1, "one") && store->repairs == 0);
}
