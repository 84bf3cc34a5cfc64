/* Implements test.h, and runs the registered tests with cmocka. */
#include "test.h"

#include <stdlib.h>
#include <unistd.h>

enum { TESTS_MAX = 512, PATHS = 8 };

typedef struct {
  void (*body)(void);
} test_case;

static struct CMUnitTest tests[TESTS_MAX];
static test_case cases[TESTS_MAX];
static size_t test_count;
static kiln__path folder;
static kiln__store the_store;
static kiln__map kept; /* This owns the memory that published entries borrow. */

kiln__store *const store = &the_store;

const char *here(const char *name) {
  static kiln__path paths[PATHS];
  static size_t next;
  return kiln__join(paths[next++ % PATHS], folder, name);
}

void write_text(const char *path, const char *text) {
  assert_true(kiln__make_parents(path, 0755));
  assert_true(kiln__write_file(path, kiln__text(text)));
}

bool exists(const char *path) {
  struct stat info;
  return lstat(path, &info) == 0;
}

static bool count_one(void *count, const char *path, const char *name) {
  (void)path, (void)name;
  return ++*(size_t *)count;
}

size_t count_in(const char *path) {
  size_t count = 0;
  assert_true(kiln__each_in(path, count_one, &count));
  return count;
}

void assert_bytes(kiln__bytes bytes, const char *expected) {
  assert_int_equal(bytes.size, strlen(expected));
  assert_memory_equal(bytes.at, expected, bytes.size);
}

void open_again(kiln__store *other) {
  kiln__path helper;
  const char *tree = getenv("KILN_TEST_TREE");
  kiln__join(helper, tree ? tree : "", "libexec/kiln/kiln-runner");
  assert_true(kiln__store_open(other, here("cache"), helper));
}

kiln__digest key_of(int number) {
  return kiln__hash((kiln__bytes){(const char *)&number, sizeof number});
}

static kiln__reader keep(kiln__buffer *items) {
  kiln__bytes copy = kiln__map_key(kiln__map_add(&kept, kiln__view(items), 0));
  kiln__buffer_free(items);
  return kiln__read(copy);
}

kiln__entry publish(int key, const char *text) {
  kiln__buffer inputs = {0}, outputs = {0};
  kiln__digest digest = kiln__hash(kiln__text(text));
  kiln__put_digest(&inputs, digest);
  size_t output = kiln__open_list(&outputs);
  kiln__put_text(&outputs, "out");
  kiln__put_digest(&outputs, digest);
  kiln__close_list(&outputs, output);
  assert_true(kiln__remove_tree("built"));
  write_text("built/out", text);
  kiln__entry entry = {.id = {key_of(key), digest},
                       .source = KILN__TRACED,
                       .inputs = keep(&inputs),
                       .outputs = keep(&outputs),
                       .bytes = kiln__make_read_only(store, "built"),
                       .reason = "",
                       .backend = "test",
                       .name = ""};
  assert_true(kiln__publish(store, &entry, "built", kiln__text("")));
  return entry;
}

const char *output_of(const kiln__entry *entry) {
  static kiln__path path;
  kiln__path place;
  return kiln__join(path, kiln__entry_folder(store, entry->id, place), "out");
}

size_t count_entries(int key) {
  kiln__buffer records = {0};
  kiln__digest digest = key_of(key);
  size_t count = 0;
  kiln__entries(store, &digest, &records);
  for (kiln__reader in = kiln__read(kiln__view(&records)); kiln__more(&in); count++)
    kiln__take_bytes(&in);
  kiln__buffer_free(&records);
  return count;
}

static int enter(void **state) {
  kiln__path pattern;
  const char *base = getenv("TMPDIR");
  (void)state;
  if (!mkdtemp(kiln__join(pattern, base ? base : "/tmp", "kiln-test-XXXXXX")) ||
      !realpath(pattern, folder) || chdir(folder) != 0)
    return -1;
  open_again(store);
  return 0;
}

static int leave(void **state) {
  (void)state;
  kiln__store_close(store);
  kiln__map_free(&kept);
  return chdir("/") == 0 && kiln__remove_tree(folder) ? 0 : -1;
}

static void run(void **state) {
  ((test_case *)*state)->body();
}

void add_test(const char *name, void (*body)(void)) {
  if (test_count == TESTS_MAX) abort();
  cases[test_count].body = body;
  tests[test_count] = (struct CMUnitTest){name, run, enter, leave, &cases[test_count]};
  test_count++;
}

int main(void) {
  umask(022);
  return _cmocka_run_group_tests("core", tests, test_count, NULL, NULL) != 0;
}
