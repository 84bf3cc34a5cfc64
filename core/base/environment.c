#include "base/environment.h"

#include "base/buffer.h"

#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

/* Not _Thread_local, which in a library that is unloaded crashes LeakSanitizer. */
static pthread_key_t in_use;
static bool has_key;

__attribute__((constructor)) static void make_key(void) {
  has_key = pthread_key_create(&in_use, NULL) == 0;
}

__attribute__((destructor)) static void delete_key(void) {
  if (has_key) pthread_key_delete(in_use);
}

static char **copy_in_use(void) {
  return has_key ? pthread_getspecific(in_use) : NULL;
}

static char **of_process(void) {
  static char *none[] = {NULL};
  return environ ? environ : none;
}

char **kiln__environment(void) {
  char **copy = copy_in_use();
  return copy ? copy : of_process();
}

char **kiln__use_environment(char **copy) {
  char **before = copy_in_use();
  if (has_key) pthread_setspecific(in_use, copy);
  return before;
}

char **kiln__copy_environment(void) {
  char **variables = of_process();
  size_t count = 0, size = 0;
  while (variables[count]) size += strlen(variables[count++]) + 1;
  char **copy = malloc((count + 1) * sizeof *copy + size);
  if (!copy) return NULL;
  char *text = (char *)(copy + count + 1);
  for (size_t i = 0; i < count; i++) text = stpcpy(copy[i] = text, variables[i]) + 1;
  copy[count] = NULL;
  return copy;
}

bool kiln__is_environment(char *const *copy) {
  char **each = of_process();
  while (copy && *copy && *each && kiln__equal(*copy, *each)) copy++, each++;
  return copy && !*copy && !*each;
}
