/* Keeps each thread's copy of the environment under a pthread key. */
#include "base/environment.h"

#include "base/buffer.h"

#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

/* A _Thread_local variable would be simpler, but in a library that is unloaded it crashes
 * LeakSanitizer. */
static pthread_key_t copy_key;
static bool has_key;

__attribute__((constructor)) static void make_key(void) {
  has_key = pthread_key_create(&copy_key, NULL) == 0;
}

__attribute__((destructor)) static void delete_key(void) {
  if (has_key) pthread_key_delete(copy_key);
}

static char **thread_copy(void) {
  return has_key ? pthread_getspecific(copy_key) : NULL;
}

static char **process_environment(void) {
  static char *none[] = {NULL};
  return environ ? environ : none;
}

char **kiln__environment(void) {
  char **copy = thread_copy();
  return copy ? copy : process_environment();
}

char **kiln__use_environment(char **copy) {
  char **before = thread_copy();
  if (has_key) pthread_setspecific(copy_key, copy);
  return before;
}

char **kiln__copy_environment(void) {
  char **variables = process_environment();
  size_t count = 0;
  size_t size = 0;
  for (; variables[count]; count++) size += strlen(variables[count]) + 1;
  char **copy = malloc((count + 1) * sizeof *copy + size);
  if (!copy) return NULL;
  char *text = (char *)(copy + count + 1);
  for (size_t i = 0; i < count; i++) {
    copy[i] = text;
    text = stpcpy(text, variables[i]) + 1;
  }
  copy[count] = NULL;
  return copy;
}

bool kiln__is_environment(char *const *copy) {
  if (!copy) return false;
  char **variables = process_environment();
  size_t i = 0;
  while (copy[i] && variables[i] && kiln__equal(copy[i], variables[i])) i++;
  return !copy[i] && !variables[i];
}
