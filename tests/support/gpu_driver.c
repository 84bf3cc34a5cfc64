#include "gpu_driver.h"

#include <elf.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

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

static gpu_object objects[OBJECTS_MAX];

static bool is_object(const void *handle) {
  return (uintptr_t)handle - (uintptr_t)objects < sizeof objects;
}

int gpu_is_foreign(const void *handle, unsigned long long context) {
  return is_object(handle) && ((const gpu_object *)handle)->context != context;
}

void *gpu_new(unsigned long long context, unsigned shared_max) {
  static size_t count;
  gpu_object *object = &objects[count++ % OBJECTS_MAX];
  *object = (gpu_object){.context = context, .shared_max = shared_max};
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

bool gpu_claim(int device) {
  char path[PATH_MAX];
  const char *folder = getenv("GPU_EXCLUSIVE");
  if (!folder) return true;
  snprintf(path, sizeof path, "%s/device-%d", folder, device);
  return lockf(open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600), F_TLOCK, 0) == 0;
}

/* The order of work *************************************************************************** */

enum { QUEUES_MAX = 32, MARKS_MAX = 256, LEGACY = 1, PER_THREAD = 2, IMPLICIT = 906 };

/* A vector clock, which counts the work of each queue that is ordered before some point. */
typedef struct {
  unsigned counts[QUEUES_MAX];
} moment;

/* A stream. When the table is full, its last entry stands for all further streams. */
typedef struct {
  unsigned long long context;
  const void *stream;
  pid_t thread; /* It is 0 except for a per-thread stream. */
  moment now;
} queue;

/* When an event was recorded, or when an address or a module was last used. */
typedef struct {
  const void *subject;
  moment at;
} mark;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static queue queues[QUEUES_MAX];
static int queue_count;
static mark marks[MARKS_MAX];
static moment host; /* What the host has waited for. */
static char breaches[LINE_MAX_SIZE];
static struct {
  const queue *of;
  pid_t thread;
  int mode;
  bool is_spoilt;
} capture;

static void unlock(const int *unused) {
  (void)unused;
  pthread_mutex_unlock(&lock);
}
#define LOCK_UNTIL_RETURN                                                                          \
  __attribute__((cleanup(unlock), unused)) int held = pthread_mutex_lock(&lock)

static void breach(const char *name) {
  size_t used = strlen(breaches);
  snprintf(breaches + used, sizeof breaches - used, "%s\n", name);
}

const char *gpu_breaches(void) {
  static char taken[sizeof breaches];
  memcpy(taken, breaches, sizeof taken);
  breaches[0] = '\0';
  return taken;
}

static void join(moment *into, const moment *other) {
  for (int i = 0; i < QUEUES_MAX; i++)
    if (other->counts[i] > into->counts[i]) into->counts[i] = other->counts[i];
}

static bool follows(const moment *later, const moment *earlier) {
  for (int i = 0; i < QUEUES_MAX; i++)
    if (earlier->counts[i] > later->counts[i]) return false;
  return true;
}

static moment *mark_of(const void *subject) {
  static size_t count;
  for (int i = 0; i < MARKS_MAX; i++)
    if (marks[i].subject == subject) return &marks[i].at;
  mark *added = &marks[count++ % MARKS_MAX];
  *added = (mark){.subject = subject};
  return &added->at;
}

static queue *queue_of(unsigned long long context, const void *stream) {
  pid_t thread = (uintptr_t)stream == PER_THREAD ? gettid() : 0;
  if ((uintptr_t)stream == LEGACY) stream = NULL;
  for (queue *each = queues; each < queues + queue_count; each++)
    if (each->context == context && each->stream == stream && each->thread == thread) return each;
  if (queue_count < QUEUES_MAX)
    queues[queue_count++] = (queue){.context = context, .stream = stream, .thread = thread};
  return &queues[queue_count - 1];
}

static bool is_blocking(const queue *of) {
  const gpu_object *object = of->stream;
  return of->thread || (object && is_object(object) && object->is_blocking);
}

/* Whether one of two streams is the legacy stream, and the other waits for it. */
static bool are_tied(const queue *a, const queue *b) {
  return a->context == b->context &&
         ((!a->stream && is_blocking(b)) || (!b->stream && is_blocking(a)));
}

static int spoil(const char *name) {
  capture.is_spoilt = true;
  gpu_note("spoilt", "%s", name);
  return GPU_CAPTURING;
}

static bool is_captured(const queue *of) {
  return of == capture.of || (gpu_settings.capturing && of->stream);
}

/* Adds one piece of work to a stream. */
static int advance(queue *self) {
  if (capture.of && !self->stream && are_tied(self, capture.of)) return spoil("the legacy stream");
  join(&self->now, &host);
  for (const queue *other = queues; other < queues + queue_count; other++)
    if (are_tied(self, other)) join(&self->now, &other->now);
  self->now.counts[self - queues]++;
  return 0;
}

static void use(const queue *by, const void *address) {
  if (!address || is_captured(by)) return;
  moment *last = mark_of(address);
  if (!follows(&by->now, last)) breach("race");
  *last = by->now;
}

int gpu_copy(unsigned long long context, const void *stream, const void *to, const void *from) {
  LOCK_UNTIL_RETURN;
  queue *self = queue_of(context, stream);
  int status = advance(self);
  use(self, to);
  use(self, from);
  return status;
}

int gpu_launch(const gpu_object *function, const void *stream, void **arguments) {
  LOCK_UNTIL_RETURN;
  queue *self = queue_of(function->context, stream);
  int status = advance(self);
  for (int i = 0; i < GPU_ARGUMENTS_MAX && gpu_settings.sizes[i]; i++)
    if (gpu_settings.sizes[i] == sizeof(void *)) use(self, *(void **)arguments[i]);
  if (is_captured(self))
    function->module->is_in_graph = true;
  else
    join(mark_of(function->module), &self->now);
  return status;
}

int gpu_record(unsigned long long context, const void *stream, const void *event) {
  LOCK_UNTIL_RETURN;
  queue *self = queue_of(context, stream);
  int status = advance(self);
  *mark_of(event) = self->now;
  return status;
}

int gpu_await(unsigned long long context, const void *stream, const void *event) {
  LOCK_UNTIL_RETURN;
  queue *self = queue_of(context, stream);
  join(&self->now, mark_of(event));
  return advance(self);
}

int gpu_sync_event(const void *event) {
  LOCK_UNTIL_RETURN;
  join(&host, mark_of(event));
  return 0;
}

int gpu_sync_stream(unsigned long long context, const void *stream) {
  LOCK_UNTIL_RETURN;
  queue *self = queue_of(context, stream);
  int status = is_captured(self) ? spoil("waiting for the stream") : advance(self);
  join(&host, &self->now);
  return status;
}

int gpu_sync(unsigned long long context) {
  LOCK_UNTIL_RETURN;
  if (capture.of && capture.of->context == context) return spoil("waiting for the context");
  for (const queue *each = queues; each < queues + queue_count; each++)
    if (each->context == context) join(&host, &each->now);
  return 0;
}

int gpu_unload(const gpu_object *module) {
  LOCK_UNTIL_RETURN;
  if (module->is_in_graph || !follows(&host, mark_of(module))) breach("unloaded");
  return 0;
}

int gpu_begin_capture(unsigned long long context, const void *stream, int mode) {
  LOCK_UNTIL_RETURN;
  if (capture.of || (uintptr_t)stream <= LEGACY) return GPU_CAPTURING;
  capture.of = queue_of(context, stream);
  capture.thread = gettid();
  capture.mode = mode;
  capture.is_spoilt = false;
  return 0;
}

int gpu_end_capture(void) {
  LOCK_UNTIL_RETURN;
  capture.of = NULL;
  return capture.is_spoilt ? GPU_CAPTURING + 1 : 0; /* This is STREAM_CAPTURE_INVALIDATED. */
}

int gpu_is_capturing(unsigned long long context, const void *stream, int *is_capturing) {
  LOCK_UNTIL_RETURN;
  const queue *self = queue_of(context, stream);
  *is_capturing = is_captured(self);
  return capture.of && !self->stream && are_tied(self, capture.of) ? IMPLICIT : 0;
}

int gpu_unsafe(const char *name) {
  LOCK_UNTIL_RETURN;
  bool is_own = capture.mode == GPU_THREAD_LOCAL && capture.thread == gettid();
  bool is_forbidden = capture.of && (capture.mode == GPU_GLOBAL || is_own);
  return is_forbidden || gpu_settings.capturing ? spoil(name) : 0;
}
