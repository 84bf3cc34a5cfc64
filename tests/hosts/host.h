/* What the test hosts share. Each scenario is a function, which the command line names. */
#pragma once

#include <kiln.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) ((condition) ? (void)0 : give_up(__FILE__, __LINE__, #condition))
#define SCENARIO(name)                                                                             \
  static void name(void);                                                                          \
  __attribute__((constructor)) static void offer_##name(void) {                                    \
    offer(#name, name);                                                                            \
  }                                                                                                \
  static void name(void)

#define TEXT(string) ((kiln_value){.type = KILN_TEXT, .size = strlen(string), .text = (string)})
#define INTEGER(value) ((kiln_value){.type = KILN_INTEGER, .integer = (value)})

extern _Thread_local kiln_error *error;

void offer(const char *name, void (*scenario)(void));
_Noreturn void give_up(const char *file, int line, const char *what);

kiln_engine *open_engine(void);
/* Makes a request for a C function `value` that returns this number. */
kiln_request *constant(int number);
/* Submits a shell command whose output is "out". */
kiln_job *submit_shell(kiln_engine *engine, const char *command);
/* Calls a job's `value`, and releases it. */
int value_of(kiln_job *job);
/* Whether `error` is of a kind and holds some words. The error is then freed. */
bool failed_with(const char *kind, const char *words);
/* Whether a job fails with such an error. The job is then released. */
bool fails_with(kiln_job *job, const char *kind, const char *words);
bool is_text(const kiln_value *value, const char *text);
int count_lines(const char *path, const char *words);
/* Waits for a file to exist. */
void await_file(const char *path);
void touch(const char *path);
