/* The harness of the core's unit tests. `TEST(name) { ... }` defines and registers a test. Each
 * test runs in a new, empty working folder, with `store` open in its subfolder cache/. */
#pragma once

#include "store/publish.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#define TEST(name)                                                                                 \
  static void name(void);                                                                          \
  __attribute__((constructor)) static void register_##name(void) {                                 \
    add_test(#name, name);                                                                         \
  }                                                                                                \
  static void name(void)

void add_test(const char *name, void (*body)(void));

extern kiln__store *const store;

/* Returns the absolute path of a name in the test's folder. The path is valid for the next few
 * calls. */
const char *here(const char *name);
/* Writes a file, and makes the folders that lead to it. */
void write_text(const char *path, const char *text);
bool exists(const char *path);
size_t count_in(const char *folder);
void assert_bytes(kiln__bytes bytes, const char *expected);

/* Opens the same cache as `store`, as another process would. */
void open_again(kiln__store *other);
kiln__digest key_of(int number);
/* Publishes an entry whose one output, "out", contains `text`. The result is valid until the test
 * ends. */
kiln__entry publish(int key, const char *text);
const char *output_of(const kiln__entry *entry);
size_t count_entries(int key);
