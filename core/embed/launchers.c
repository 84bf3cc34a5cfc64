/* Launches kernels for a C host. Lua makes the first launch with some traits, and describes the
 * route that it took (lua/kiln/front/embed/launchers.lua). The launcher keeps that route, and later
 * launches with the same traits follow it. A route is kept until its job is released, so a thread
 * can find it and follow it with no lock. */
#include "base/hash.h"
#include "embed/engine.h"
#include "embed/errors.h"
#include "embed/job.h"
#include "embed/values.h"
#include "launch/routes.h"

#include <fenv.h>
#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

enum { BUCKETS = 256 };

typedef struct entry {
  struct entry *older; /* The next in its bucket. */
  atomic_flag is_listed;
  uint64_t hash;
  size_t key_size; /* The key is the start of that under which the job keeps the entry. */
  kiln__route route;
} entry;

struct kiln_launcher {
  kiln_job *job;
  int64_t number;                 /* Lua knows the kernel by this, among the job's. */
  const volatile bool *is_hooked; /* Lua sets this while the kernel has hooks to call. */
  bool is_exact[KILN__VALUES_MAX];
  _Atomic(const kiln__driver *) driver; /* It is known from the first route on a GPU. */
  atomic_int count;
  _Atomic(entry *) buckets[BUCKETS];
};

kiln_launcher *kiln_bind(kiln_job *job, const char *member, kiln_error **error) {
  kiln_value *bound = kiln__ask_about(job, "bind", member ? member : "", error);
  if (!bound) return NULL;
  kiln_launcher made = {.job = job, .number = kiln_get(bound, "number")->integer};
  made.is_hooked = kiln_get(bound, "is_hooked")->pointer;
  const kiln_value *exact = kiln_get(bound, "is_exact");
  for (size_t i = 0; i < exact->size && i < KILN__VALUES_MAX; i++)
    made.is_exact[i] = exact->items[i].integer;
  free(bound);
  kiln__bytes name = {(const char *)&made.number, sizeof made.number};
  kiln_launcher *launcher = kiln__keep(job, name, &made, sizeof made);
  if (!launcher) kiln__fail_for_memory(error);
  return launcher;
}

/* Reading a launch **************************************************************************** */

/* Lua takes a whole number for an integer, except -0. Which type it gives to one that is too large
 * to be exact is no trait, so this returns false for that. */
static bool read_number(double number, kiln__argument *argument) {
  bool is_small = fabs(number) < 0x1p53;
  bool is_whole = is_small && (double)(int64_t)number == number;
  if (is_whole && !(number == 0 && signbit(number)))
    *argument = (kiln__argument){KILN__SIGNED, {.integer = (uint64_t)(int64_t)number}};
  else
    *argument = (kiln__argument){KILN__REAL, {.wide = number}};
  return is_small || !(fabs(number) <= 0x1p64);
}

static bool read_argument(kiln__key *key, size_t position, const kiln_value *value, bool is_exact,
                          kiln__argument *argument) {
  kiln__record record = {.type = value->type, .position = (uint8_t)position};
  *argument = (kiln__argument){KILN__SIGNED, {.integer = (uint64_t)value->integer}};
  switch (value->type) {
  case KILN_INTEGER:
    break;
  case KILN_BOOLEAN:
    argument->word.integer = value->integer != 0;
    break;
  case KILN_UNSIGNED:
    if (value->integer < 0) argument->form = KILN__UNSIGNED;
    break;
  case KILN_NUMBER:
    if (!read_number(value->number, argument)) return false;
    break;
  case KILN_FLOAT:
    record.bits = value->size == sizeof(float) ? 32 : 64;
    argument->form = KILN__REAL;
    argument->word.wide = record.bits == 32 ? (float)value->number : value->number;
    break;
  case KILN_NIL:
    argument->form = KILN__ABSENT;
    return kiln__key_record(key, &record);
  case KILN_TEXT:
    argument->form = KILN__CONSTANT;
    return value->text && kiln__key_text(key, record, value->text, value->size);
  case KILN_POINTER:
    if (value->pointer)
      return !is_exact && kiln__key_address(key, record, (uintptr_t)value->pointer, argument);
    *argument = (kiln__argument){KILN__NONE, {0}};
    return kiln__key_record(key, &record);
  case KILN_TENSOR:
    if (value->integer) record.flags = KILN__IS_READ_ONLY;
    return value->pointer && !is_exact && kiln__key_tensor(key, record, value->pointer, argument);
  default:
    return false;
  }
  return kiln__key_number(key, record, is_exact, argument);
}

/* A launch that has been read. */
typedef struct {
  const kiln__driver *driver; /* The driver whose context is in the key, or NULL. */
  uint64_t hash;
  kiln__launch launch;
  kiln__argument arguments[KILN__VALUES_MAX];
  kiln__key key;
} reading;

/* Returns false if the launch can have no route. */
static bool read_launch(kiln_launcher *self, const kiln_launch_options *options,
                        const kiln_value *arguments, size_t count, reading *read) {
  kiln__key *key = &read->key;
  if (count > KILN__VALUES_MAX || (count && !arguments)) return false;
  if (self->is_hooked && *self->is_hooked) return false;
  read->launch = (kiln__launch){read->arguments, (int)count, .stream = options->stream};
  memcpy(read->launch.grid, options->grid, sizeof options->grid);
  key->size = 0;
  kiln__key_bytes(key, options->block, sizeof options->block);
  kiln__key_bytes(key, &options->shared, sizeof options->shared);
  for (size_t i = 0; i < count; i++)
    if (!read_argument(key, i, &arguments[i], self->is_exact[i], &read->arguments[i])) return false;
  read->driver = atomic_load(&self->driver);
  bool has_stream = options->stream != NULL; /* Lua refuses one for a kernel on the host. */
  if (read->driver ? !kiln__key_place(key, read->driver, &read->launch)
                   : !kiln__key_bytes(key, &has_stream, sizeof has_stream))
    return false;
  read->hash = kiln__hash64(key->bytes, key->size);
  return true;
}

/* Keeping routes ****************************************************************************** */

static const kiln__route *find_route(kiln_launcher *self, const reading *read) {
  const kiln__key *key = &read->key;
  for (entry *each = atomic_load(&self->buckets[read->hash % BUCKETS]); each; each = each->older)
    if (each->hash == read->hash && each->key_size == key->size &&
        memcmp(kiln__map_key(each).at, key->bytes, key->size) == 0)
      return &each->route;
  return NULL;
}

/* Keeps the route that Lua has just taken, unless it is kept already. The same traits may have had
 * a route in a context that has since been destroyed, and the new route then comes before it. */
static void learn(kiln_launcher *self, reading *read, const kiln_value *encoded) {
  kiln__key *key = &read->key;
  entry made = {.hash = read->hash, .key_size = key->size};
  if (!kiln__read_route(&made.route, (kiln__bytes){encoded->text, encoded->size})) return;
  uint64_t suffix[] = {(uint64_t)self->number, made.route.context_id};
  if (!kiln__key_bytes(key, suffix, sizeof suffix)) return;
  entry *kept = kiln__keep(self->job, (kiln__bytes){key->bytes, key->size}, &made, sizeof made);
  if (!kept) return;
  if (kept->route.driver.launch && !read->driver) {
    atomic_store(&self->driver, &kept->route.driver);
    return; /* The key lacks the thread's context, so the route is not listed. */
  }
  if (atomic_flag_test_and_set(&kept->is_listed)) return;
  _Atomic(entry *) *bucket = &self->buckets[read->hash % BUCKETS];
  kept->older = atomic_load(bucket);
  while (!atomic_compare_exchange_weak(bucket, &kept->older, kept)) continue;
  self->count++;
}

/* Launching *********************************************************************************** */

static void put_sizes(kiln__buffer *out, const uint32_t sizes[3]) {
  size_t list = kiln__open_list(out);
  for (int i = 0; i < 3; i++) kiln__put_number(out, sizes[i]);
  kiln__close_list(out, list);
}

/* Has Lua make a launch, and learns its route if `read` is not NULL. The result of Lua's job is the
 * route, or false if there is none. It is true if the launch has had to wait, and is now ready to
 * be resumed on this thread. */
static bool launch_in_lua(kiln_launcher *self, const kiln_launch_options *options,
                          const kiln_value *arguments, size_t count, reading *read,
                          kiln_error **error) {
  kiln__buffer message = {0};
  kiln__put_number(&message, self->job->id);
  kiln__put_number(&message, (double)self->number);
  kiln__put_boolean(&message, read != NULL);
  put_sizes(&message, options->grid);
  put_sizes(&message, options->block);
  kiln__put_number(&message, options->shared);
  kiln__put_value(&message, &(kiln_value){.type = KILN_POINTER, .pointer = options->stream});
  kiln__put_arguments(&message, arguments, count);
  kiln_job *job = kiln__call_privately(self->job->engine, "launch", &message);
  const kiln_value *result = kiln_result(job, error);
  while (result && result->type == KILN_BOOLEAN && result->integer) {
    kiln_job *paused = job;
    kiln__put_number(&message, paused->id);
    job = kiln__call_privately(self->job->engine, "resume", &message);
    kiln_release(paused);
    result = kiln_result(job, error);
  }
  if (read && result && result->type == KILN_TEXT) learn(self, read, result);
  kiln_release(job);
  return result != NULL;
}

static bool fail_for_exception(kiln_error **error, const char *name, const char *what) {
  char message[KILN__NAME_MAX + KILN__WHAT_MAX + sizeof KILN__THREW];
  snprintf(message, sizeof message, KILN__THREW, name, what);
  return kiln__fail(error, "exception", message);
}

static bool dispatch(kiln_launcher *self, const kiln_launch_options *options,
                     const kiln_value *arguments, size_t count, kiln_error **error) {
  reading read;
  char what[KILN__WHAT_MAX];
  bool is_read =
      kiln__may_wait(self->job->engine) && read_launch(self, options, arguments, count, &read);
  const kiln__route *route = is_read ? find_route(self, &read) : NULL;
  kiln__arrival arrival = route ? kiln__follow(route, &read.launch, what) : KILN__DECLINED;
  if (arrival == KILN__LAUNCHED) return true;
  if (arrival == KILN__THROWN) return fail_for_exception(error, route->name, what);
  bool has_room = self->count < KILN__ROUTES_MAX;
  return launch_in_lua(self, options, arguments, count, is_read && has_room ? &read : NULL, error);
}

/* A kernel runs as it would in Lua: in the default floating-point mode, and uncancelled. */
bool kiln_launch(kiln_launcher *launcher, const kiln_launch_options *options,
                 const kiln_value *arguments, size_t count, kiln_error **error) {
  femode_t mode;
  int cancellation;
  if (!launcher || !options)
    return kiln__fail(error, "usage", "a launch needs a launcher and options");
  pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
  int traps = fegetexcept();
  fegetmode(&mode);
  fesetmode(FE_DFL_MODE);
  bool ok = dispatch(launcher, options, arguments, count, error);
  if (traps) feclearexcept(traps); /* The x87 unit would trap later on a flag that was left. */
  fesetmode(&mode);
  pthread_setcancelstate(cancellation, NULL);
  return ok;
}
