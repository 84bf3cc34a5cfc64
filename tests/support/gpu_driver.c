#include "gpu_driver.h"

#include <elf.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

enum { OBJECTS_MAX = 4096, LOG_MAX = 1 << 16, LINE_MAX_SIZE = 512 };

struct gpu_settings gpu_settings = {.devices = 2, .version = 99000};

static char calls[LOG_MAX];
static size_t length;

int gpu_note(const char *name, const char *format, ...) {
  char line[LINE_MAX_SIZE * 3 / 4];
  va_list values;
  if (length + LINE_MAX_SIZE > LOG_MAX) return 0;
  va_start(values, format);
  vsnprintf(line, sizeof line, format, values);
  va_end(values);
  length += snprintf(calls + length, LINE_MAX_SIZE, "%s %s\n", name, line);
  return 0;
}

void(gpu_note_arguments)(void **arguments) {
  for (int i = 0; i < GPU_ARGUMENTS_MAX && gpu_settings.sizes[i]; i++) {
    char hex[LINE_MAX_SIZE] = "";
    for (int j = 0; j < gpu_settings.sizes[i]; j++)
      snprintf(hex + 2 * j, 3, "%02x", ((unsigned char *)arguments[i])[j]);
    gpu_note("argument", "%s", hex);
  }
}

const char *gpu_calls(void) {
  calls[length] = '\0';
  length = 0;
  return calls;
}

static _Alignas(16) gpu_object objects[OBJECTS_MAX];

int gpu_is_foreign(const void *handle, unsigned long long context) {
  return (uintptr_t)handle - (uintptr_t)objects < sizeof objects &&
         ((const gpu_object *)handle)->context != context;
}

void *gpu_new(unsigned long long context, unsigned shared_max) {
  static size_t count;
  gpu_object *object = &objects[count++ % OBJECTS_MAX];
  *object = (gpu_object){context, shared_max};
  return object;
}

/* They name the architecture. Zero for what is not ELF. */
unsigned gpu_elf_flags(const void *image) {
  Elf64_Ehdr header;
  if (memcmp(image, ELFMAG, SELFMAG) != 0) return 0;
  memcpy(&header, image, sizeof header);
  return header.e_flags;
}

void gpu_on_thread(void *(*action)(void *)) {
  pthread_t thread;
  if (pthread_create(&thread, NULL, action, NULL) == 0) pthread_join(thread, NULL);
}
