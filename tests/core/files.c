/* Tests paths, copying and removing, digests, and the digest cache. */
#include "test.h"

#include "deps/snapshot.h"

#include <stdio.h>
#include <sys/inotify.h>
#include <unistd.h>

static void assert_digest(kiln__digest digest, const char *expected) {
  kiln__hex hex;
  assert_string_equal(kiln__to_hex(hex, digest), expected);
}

static kiln__digest tree(const char *path) {
  kiln__digest digest;
  assert_true(kiln__hash_tree(path, &digest));
  return digest;
}

static const char *long_text(void) {
  static char text[100001];
  return memset(text, 'a', sizeof text - 1);
}

TEST(paths_that_do_not_fit_name_nothing) {
  kiln__path path;
  assert_string_equal(kiln__join(path, "/a", "b"), "/a/b");
  assert_string_equal(kiln__join(path, "/a", long_text()), "");
  assert_string_equal(kiln__format(path, "%.*s", PATH_MAX, long_text()), "");
  assert_int_equal(strlen(kiln__format(path, "%.*s", PATH_MAX - 1, long_text())), PATH_MAX - 1);
}

TEST(paths_are_compared_by_whole_names) {
  assert_true(kiln__within("/a/b", "/a") && kiln__within("/a", "/a"));
  assert_false(kiln__within("/ab", "/a"));
  assert_bytes(kiln__parent("/a/b"), "/a");
  assert_bytes(kiln__parent("/a"), "");
}

TEST(copying_replaces_files_and_follows_links) {
  kiln__buffer text = {0};
  write_text("from/deep/file", "new");
  write_text("to/link", "old");
  assert_int_equal(symlink("deep/file", "from/link") | link("to/link", "loaded"), 0);
  assert_true(kiln__copy_tree("from", "to"));
  assert_true(kiln__read_file("to/link", &text) && kiln__read_file("loaded", &text));
  assert_bytes(kiln__view(&text), "newold");
  assert_true(kiln__same(tree("to/link"), tree("to/deep/file")));
  kiln__buffer_free(&text);
}

TEST(copying_refuses_a_pipe_and_leaves_nothing) {
  assert_int_equal(mkfifo("pipe", 0600), 0);
  assert_false(kiln__copy_tree("pipe", "copy"));
  assert_false(exists("copy"));
}

TEST(removing_takes_read_only_folders_and_follows_no_link) {
  write_text("tree/shut/file", "");
  write_text("outside/file", "");
  assert_int_equal(symlink("../outside", "tree/link") | chmod("tree/shut", 0), 0);
  assert_true(kiln__remove_tree("tree") && kiln__remove_tree("tree"));
  assert_true(!exists("tree") && exists("outside/file"));
}

/* The expected values come from libxxhash 0.8. */
TEST(digests_are_xxh3) {
  assert_digest(kiln__hash(kiln__text("")), "99aa06d3014798d86001c324468d497f");
  assert_digest(kiln__hash(kiln__text("abc")), "06b05ab6733a618578af5f94892f3950");
  assert_int_equal(kiln__hash64("", 0), 0x2d06800538d394c2);
  write_text("long", long_text());
  assert_digest(tree("long"), "819d5302938c790308f809ef04c54838");
}

TEST(digests_survive_hex) {
  kiln__hex hex;
  kiln__digest digest = kiln__unique(), read;
  assert_true(kiln__from_hex(kiln__to_hex(hex, digest), &read) && kiln__same(digest, read));
  assert_false(kiln__from_hex(hex + 1, &read));
  assert_false(kiln__same(digest, kiln__unique()));
}

TEST(digests_tell_kinds_apart) {
  write_text("file", "x");
  write_text("program", "x");
  write_text("empty", "");
  assert_int_equal(chmod("program", 0755) | symlink("x", "link") | mkdir("folder", 0755), 0);
  assert_false(kiln__same(tree("file"), tree("program")));
  assert_false(kiln__same(tree("file"), tree("link")));
  assert_false(kiln__same(tree("empty"), tree("folder")));
}

TEST(digests_of_folders_cover_names_and_content) {
  kiln__digest names, later;
  write_text("a/deep/file", "1");
  write_text("b/deep/file", "1");
  assert_true(kiln__same(tree("a"), tree("b")) && kiln__hash_names("b/deep", &names));
  write_text("b/deep/file", "2");
  assert_false(kiln__same(tree("a"), tree("b")));
  assert_true(kiln__hash_names("b/deep", &later) && kiln__same(names, later));
  write_text("b/deep/file", "1");
  assert_int_equal(rename("b/deep/file", "b/deep/other"), 0);
  assert_false(kiln__same(tree("a"), tree("b")));
}

TEST(digests_wait_for_no_pipe) {
  kiln__digest digest;
  assert_int_equal(mkfifo("pipe", 0600), 0);
  assert_false(kiln__hash_tree("pipe", &digest) || kiln__hash_tree("nothing", &digest));
}

static kiln__stat_entry stat_when_not_racy(const char *path) {
  kiln__snapshot snapshot = {.store = store};
  struct stat info;
  assert_int_equal(lstat(path, &info), 0);
  while (kiln__is_racy(&info)) usleep(10000);
  kiln__stat_entry *entry = kiln__stat(&snapshot, kiln__text(path));
  kiln__value_of(&snapshot, entry);
  kiln__stat_entry copy = *entry;
  kiln__snapshot_clear(&snapshot);
  return copy;
}

static bool is_read_again(const char *path) {
  char events[256];
  int watcher = inotify_init1(IN_NONBLOCK);
  assert_true(inotify_add_watch(watcher, path, IN_ACCESS) >= 0);
  assert_true(kiln__same(stat_when_not_racy(path).value, tree("copy")));
  bool was_read = read(watcher, events, sizeof events) > 0;
  close(watcher);
  return was_read;
}

TEST(digest_cache_serves_until_the_stat_hash_changes) {
  for (size_t skipped = 0; skipped < 2; skipped++) {
    write_text("big", long_text() + skipped);
    write_text("copy", long_text() + skipped);
    assert_true(is_read_again(here("big")));
    bool has_stat_hash = stat_when_not_racy(here("big")).stat_hash; /* A file in memory has none. */
    assert_true(is_read_again(here("big")) != has_stat_hash);
  }
}
