/* Tests the depfile parser, and the manifests that the recorder makes from the paths that a job
 * uses. */
#include "test.h"

#include "deps/depfile.h"
#include "deps/manifest.h"
#include "deps/recorder.h"

#include <stdio.h>
#include <unistd.h>

static void assert_depfile(const char *text, const char *expected) {
  kiln__buffer names = {0}, joined = {0};
  kiln__parse_depfile(kiln__text(text), &names);
  for (kiln__reader in = kiln__read(kiln__view(&names)); kiln__more(&in);) {
    kiln__bytes name = kiln__take_bytes(&in);
    kiln__append(&joined, name.at, name.size);
    kiln__append(&joined, "|", 1);
  }
  assert_bytes(kiln__view(&joined), expected);
  kiln__buffer_free(&names);
  kiln__buffer_free(&joined);
}

TEST(depfile_gives_the_prerequisites_of_every_rule) {
  assert_depfile("", "");
  assert_depfile("a.o b.o : a.c \\\n b.h\nb.h:\nc.o: c.h", "a.c|b.h|c.h|");
  assert_depfile("a.o: a.c\\\r\n\tb.h\r\nb.h:\r\n", "a.c|b.h|");
}

TEST(depfile_undoes_escapes) {
  assert_depfile("a\\ b.o: c\\ d e\\#f $$g h:i", "c d|e#f|$g|h:i|");
  assert_depfile("o: a\\b c\\\\\\ d e\\\\ f\\", "a\\b|c\\ d|e\\|f\\|");
}

static kiln__recorder recorder;
static kiln__buffer manifest;

static void note(const char *name, kiln__use use) {
  recorder.before.store = store;
  if (!recorder.search_path) recorder.search_path = "";
  kiln__note(&recorder, getpid(), here(name), use);
}

static bool conclude(void) {
  manifest.size = 0;
  bool is_cacheable = kiln__recorder_finish(&recorder, &manifest);
  kiln__recorder_free(&recorder);
  recorder = (kiln__recorder){0};
  return is_cacheable;
}

/* Returns the subject of the first stale dependency, or "none". */
static const char *first_stale(const char *search_path) {
  kiln__snapshot snapshot = {.store = store};
  bool improved = false;
  const char *path = kiln__check_manifest(&snapshot, search_path, &manifest, &improved);
  kiln__snapshot_clear(&snapshot);
  return path ? path : "none";
}

TEST(manifest_follows_content_and_not_time) {
  write_text("header", "1");
  note("header", KILN__READS);
  assert_true(conclude());
  kiln__digest id = kiln__manifest_id(kiln__view(&manifest));
  write_text("header", "2");
  assert_string_equal(first_stale(""), here("header"));
  write_text("header", "1");
  usleep(100000); /* Once the file is no longer racy, its dependency gets a stat hash. */
  assert_string_equal(first_stale(""), "none");
  assert_true(kiln__same(id, kiln__manifest_id(kiln__view(&manifest))));
  write_text("header", "3");
  assert_string_equal(first_stale(""), here("header"));
}

static void exchange_folders(void) {
  assert_int_equal(rename("folder", "spare"), 0);
  assert_int_equal(rename("other", "folder"), 0);
  assert_int_equal(rename("spare", "other"), 0);
}

TEST(manifest_takes_no_stat_hash_from_a_file_that_was_not_read) {
  kiln__snapshot snapshot = {.store = store};
  bool improved = false;
  write_text("folder/header", "1");
  write_text("other/header", "2");
  usleep(100000);
  note("folder/header", KILN__READS);
  assert_true(conclude());
  exchange_folders();
  kiln__stat(&snapshot, kiln__text(here("folder/header")));
  exchange_folders();
  assert_null(kiln__check_manifest(&snapshot, "", &manifest, &improved));
  kiln__snapshot_clear(&snapshot);
  exchange_folders();
  assert_string_equal(first_stale(""), here("folder/header"));
}

TEST(manifest_takes_no_stat_hash_from_a_folder_that_was_not_searched) {
  kiln__snapshot snapshot = {.store = store};
  bool improved = false;
  write_text("folder/inner/else", "");
  write_text("other/inner/header", "");
  usleep(100000);
  note("folder/inner/header", KILN__PROBES);
  assert_true(conclude());
  exchange_folders();
  kiln__stat(&snapshot, kiln__text(here("folder/inner")));
  exchange_folders();
  assert_null(kiln__check_manifest(&snapshot, "", &manifest, &improved));
  kiln__snapshot_clear(&snapshot);
  exchange_folders();
  assert_string_equal(first_stale(""), here("folder/inner/header"));
}

TEST(manifest_covers_what_was_absent_or_listed) {
  write_text("listed/a", "");
  note("missing/header", KILN__PROBES);
  note("listed", KILN__LISTS);
  assert_true(conclude());
  write_text("unrelated", "");
  assert_string_equal(first_stale(""), "none");
  write_text("missing/header", "");
  assert_string_equal(first_stale(""), here("missing"));
  write_text("listed/b", "");
  assert_string_equal(first_stale(""), here("listed"));
}

TEST(manifest_covers_each_link_on_the_way) {
  write_text("a/header", "same");
  write_text("b/header", "same");
  assert_int_equal(symlink("a", "link") | symlink("loop", "loop"), 0);
  note("b/../link/./header", KILN__READS);
  note("loop", KILN__READS);
  assert_true(conclude());
  write_text("a/header", "other");
  assert_string_equal(first_stale(""), here("a/header"));
  write_text("a/header", "same");
  assert_int_equal(unlink("link") | symlink("b", "link"), 0);
  assert_string_equal(first_stale(""), here("link"));
}

static const char *numbered(const char *folder, size_t number) {
  static kiln__path path;
  return kiln__format(path, "%s/%02zu", folder, number);
}

/* The names make paths that begin with an opened folder's, and are beneath it or only beside it. */
TEST(manifest_covers_each_of_many_files_in_a_folder) {
  static const char *const FOLDERS[] = {"many", "many/10-more", "many-more", "many2"};
  enum { FILES = 16 };
  for (size_t i = 0; i < KILN__COUNT(FOLDERS) * FILES; i++)
    write_text(numbered(FOLDERS[i / FILES], i % FILES), "1");
  usleep(100000);
  for (size_t i = 0; i < KILN__COUNT(FOLDERS) * FILES; i++)
    note(numbered(FOLDERS[i / FILES], i % FILES), KILN__READS);
  assert_true(conclude());
  size_t descriptors = count_in("/proc/self/fd");
  for (size_t i = KILN__COUNT(FOLDERS) * FILES; i--;) {
    const char *path = numbered(FOLDERS[i / FILES], i % FILES);
    assert_string_equal(first_stale(""), "none");
    write_text(path, "2");
    assert_string_equal(first_stale(""), here(path));
    write_text(path, "1");
  }
  assert_int_equal(count_in("/proc/self/fd"), descriptors);
}

TEST(manifest_names_the_program_and_not_the_search_path) {
  kiln__path first, longer, other;
  write_text("bin/tool", "");
  write_text("other/tool", "");
  recorder.search_path = kiln__format(first, "%s", here("bin"));
  note("bin/tool", KILN__READS);
  assert_true(conclude());
  assert_string_equal(first_stale(kiln__format(longer, "%s:%s", here("empty"), first)), "none");
  assert_string_equal(first_stale(kiln__format(other, "%s:%s", here("other"), first)), "tool");
}

TEST(recorder_leaves_out_what_the_job_made) {
  note("made", KILN__OVERWRITES);
  write_text("made", "1");
  note("made", KILN__READS);
  assert_true(conclude());
  write_text("made", "2");
  assert_string_equal(first_stale(""), "none");
}

TEST(result_is_uncacheable_if_the_job_creates_a_file_that_was_absent) {
  note("made", KILN__CREATES);
  write_text("made", "1");
  assert_false(conclude());
}

TEST(result_is_uncacheable_if_an_input_changes_during_the_job) {
  write_text("header", "1");
  note("header", KILN__READS);
  write_text("header", "22");
  assert_false(conclude());
  note("late", KILN__PROBES);
  write_text("late", "");
  assert_false(conclude());
}

TEST(result_is_uncacheable_if_a_pipe_was_read) {
  assert_int_equal(mkfifo("pipe", 0600), 0);
  note("pipe", KILN__PROBES);
  assert_true(conclude());
  note("pipe", KILN__READS);
  assert_false(conclude());
}

TEST(recorder_skips_no_name_below_a_folder_that_it_knows) {
  write_text("folder/known", "1");
  write_text("target", "1");
  assert_int_equal(symlink("../target", "folder/link"), 0);
  note("folder/known", KILN__READS);
  note("folder/link", KILN__READS);
  write_text("target", "22");
  assert_false(conclude());
  note("folder/known", KILN__READS);
  note("folder/.", KILN__OBSERVES);
  note("folder/", KILN__OBSERVES);
  assert_false(conclude());
}

TEST(digest_cache_finds_each_pair_of_a_large_record) {
  enum { COUNT = 1000, STRIDE = 4096 }; /* The stride makes the stat hashes collide. */
  kiln__digest_cache digest_cache = {0};
  kiln__digest_cache_key key = {key_of(0), COUNT};
  kiln__digest found;
  for (int i = 0; i < COUNT; i++)
    kiln__digest_cache_put(&digest_cache, key, (uint64_t)i * STRIDE + 1, key_of(i));
  kiln__digest_cache_save(&digest_cache, store);
  kiln__digest_cache_clear(&digest_cache);
  for (int i = 0; i <= COUNT; i++) {
    bool is_found =
        kiln__digest_cache_get(&digest_cache, store, key, (uint64_t)i * STRIDE + 1, &found);
    assert_int_equal(is_found, i < COUNT);
    assert_true(!is_found || kiln__same(found, key_of(i)));
  }
  kiln__digest_cache_clear(&digest_cache);
}

TEST(snapshot_reads_several_huge_files_in_the_background) {
  enum { SIZE = 16 << 20 };
  kiln__snapshot snapshot = {.store = store};
  kiln__stat_entry *entries[2];
  const char *names[] = {"one", "two"};
  for (size_t i = 0; i < KILN__COUNT(names); i++) {
    write_text(names[i], names[i]);
    assert_int_equal(truncate(names[i], SIZE), 0);
    entries[i] = kiln__stat(&snapshot, kiln__text(here(names[i])));
    entries[i]->stat_hash = entries[i]->raw_stat_hash; /* A file this new would have none. */
    assert_true(kiln__start_value(&snapshot, entries[i]));
  }
  for (size_t i = 0; i < KILN__COUNT(names); i++) {
    kiln__digest expected;
    assert_true(kiln__hash_file(names[i], &expected));
    assert_true(kiln__same(kiln__value_of(&snapshot, entries[i]), expected));
  }
  kiln__snapshot_clear(&snapshot);
}
