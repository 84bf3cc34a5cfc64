/* Reads and follows routes, as routes.h describes. */
#include "launch/routes.h"

#include "base/wire.h"

#include <math.h>
#include <stdio.h>

/* Every integer of smaller magnitude is a double too. */
static const int64_t EXACT_LIMIT = INT64_C(1) << 53;
/* A kernel for the processor counts its programs in a long. */
static const double PROGRAMS_LIMIT = 0x1p62;

static kiln__field take_field(kiln__reader in) {
  kiln__field field;
  field.position = (int16_t)kiln__take_number(&in);
  field.offset = (uint16_t)kiln__take_count(&in);
  field.code = (uint8_t)kiln__take_count(&in);
  field.bits = (uint8_t)kiln__take_count(&in);
  field.divisor = kiln__take_count(&in);
  return field;
}

static void take_gpu(kiln__reader *in, kiln__route *route) {
  kiln__take_fixed(in, &route->driver, sizeof route->driver);
  kiln__take_fixed(in, (void *)&route->context, sizeof route->context);
  kiln__take_fixed(in, &route->context_id, sizeof route->context_id);
  for (int i = 0; i < 3; i++) route->block[i] = (unsigned)kiln__take_count(in);
  route->shared = (unsigned)kiln__take_count(in);
}

bool kiln__read_route(kiln__route *route, kiln__bytes encoded) {
  kiln__reader in = kiln__read(encoded);
  *route = (kiln__route){0};
  snprintf(route->name, sizeof route->name, "%s", kiln__take_text(&in));
  kiln__take_fixed(&in, (void *)&route->function, sizeof route->function);
  kiln__take_fixed(&in, (void *)&route->catcher, sizeof route->catcher);
  kiln__bytes frame = kiln__take_bytes(&in);
  if (frame.size > sizeof route->frame) return false;
  memcpy(route->frame, frame.at, frame.size);
  route->frame_size = frame.size;
  kiln__reader fields = kiln__take_list(&in);
  while (kiln__more(&fields) && route->count < KILN__VALUES_MAX)
    route->fields[route->count++] = take_field(kiln__take_list(&fields));
  if (kiln__more(&in)) take_gpu(&in, route);
  return !in.bad && !kiln__more(&fields);
}

static bool fits_integer(const kiln__field *to, const kiln__argument *argument) {
  if (argument->form == KILN__UNSIGNED) return to->code == DL_UINT && to->bits == 64;
  return argument->form == KILN__SIGNED &&
         kiln__integer_fits((int64_t)argument->word.integer, to->code, to->bits);
}

static bool to_float(const kiln__field *to, const kiln__argument *argument, kiln__word *word) {
  int64_t integer = (int64_t)argument->word.integer;
  bool is_exact = argument->form == KILN__SIGNED && integer > -EXACT_LIMIT && integer < EXACT_LIMIT;
  if (!is_exact && argument->form != KILN__REAL) return false;
  double number = is_exact ? (double)integer : argument->word.wide;
  word->wide = number;
  if (to->bits == 64) return true;
  word->narrow = (float)number;
  /* An integer that a float would round, and a number that overflows one, are for Lua to judge. */
  return is_exact ? word->narrow == number : !isinf(word->narrow) || isinf(number);
}

static bool store(const kiln__field *to, const kiln__argument *argument, char *frame) {
  kiln__word word = argument->word;
  bool fits;
  if (to->code == DL_HANDLE)
    fits = argument->form == KILN__ADDRESS || argument->form == KILN__NONE;
  else
    fits = to->code == DL_FLOAT ? to_float(to, argument, &word) : fits_integer(to, argument);
  if (to->bits == 64) /* A copy of a known size is far quicker. */
    memcpy(frame + to->offset, &word, sizeof word);
  else
    memcpy(frame + to->offset, &word, (size_t)to->bits / 8);
  return fits && (word.integer & (to->divisor - 1)) == 0;
}

/* Memory is always passed. If some was not, Lua took it for a value that its traits do not show. */
static bool fill_frame(const kiln__route *route, const kiln__launch *launch, char *frame) {
  int unpassed = 0;
  for (int i = 0; i < launch->count; i++) unpassed += launch->arguments[i].form == KILN__ADDRESS;
  memcpy(frame, route->frame, route->frame_size);
  for (int i = 0; i < route->count; i++) {
    const kiln__field *each = &route->fields[i];
    if (each->position < 0 || each->position >= launch->count) continue;
    const kiln__argument *argument = &launch->arguments[each->position];
    if (argument->form != KILN__ABSENT && !store(each, argument, frame)) return false;
    unpassed -= argument->form == KILN__ADDRESS;
  }
  return unpassed == 0;
}

static uint64_t current_context(const kiln__driver *driver) {
  uint64_t id;
  int index;
  if (driver->context_id) return driver->context_id(NULL, &id) == 0 ? id : KILN__NO_CONTEXT;
  return driver->get_device(&index) == 0 ? (uint64_t)index : KILN__NO_CONTEXT;
}

bool kiln__key_place(kiln__key *key, const kiln__driver *driver, kiln__launch *launch) {
  launch->current = current_context(driver);
  uint64_t place[] = {launch->current, launch->stream == NULL};
  return kiln__key_bytes(key, place, sizeof place);
}

/* A context is known by its id, because its address may be reused once it is destroyed. */
static bool enter(const kiln__route *route) {
  const kiln__driver *driver = &route->driver;
  uint64_t id;
  if (!driver->context_id) return driver->set_device((int)route->context_id) == 0;
  return driver->context_id(route->context, &id) == 0 && id == route->context_id &&
         driver->push(route->context) == 0;
}

static void leave(const kiln__driver *driver, uint64_t previous) {
  void *popped;
  if (driver->context_id)
    driver->pop(&popped);
  else
    driver->set_device((int)previous);
}

static bool queue(const kiln__route *route, const kiln__launch *launch, char *frame) {
  const uint32_t *grid = launch->grid;
  const unsigned *block = route->block;
  void *addresses[KILN__VALUES_MAX];
  for (int i = 0; i < route->count; i++) addresses[i] = frame + route->fields[i].offset;
  bool is_current = launch->current == route->context_id;
  if (!is_current && !enter(route)) return false;
  int status = route->driver.launch(route->function, grid[0], grid[1], grid[2], block[0], block[1],
                                    block[2], route->shared, launch->stream, addresses, NULL);
  if (!is_current) leave(&route->driver, launch->current);
  return status == 0;
}

static kiln__arrival run_on_gpu(const kiln__route *route, const kiln__launch *launch, char *frame) {
  bool is_empty = !launch->grid[0] || !launch->grid[1] || !launch->grid[2];
  return is_empty || queue(route, launch, frame) ? KILN__LAUNCHED : KILN__DECLINED;
}

static void call(const void *function, void *frame) {
  ((void (*)(void *))function)(frame);
}

/* The function takes the address of the frame, which begins with the grid. */
static kiln__arrival run_on_host(const kiln__route *route, const kiln__launch *launch,
                                 kiln__word *frame, char *what) {
  const uint32_t *grid = launch->grid;
  if ((double)grid[0] * grid[1] * grid[2] >= PROGRAMS_LIMIT) return KILN__DECLINED;
  for (int i = 0; i < KILN__GRID_WORDS; i++) frame[i].integer = grid[i];
  if (!route->catcher)
    call(route->function, frame);
  else if (!route->catcher(call, route->function, frame, what, KILN__WHAT_MAX))
    return KILN__THROWN;
  return KILN__LAUNCHED;
}

kiln__arrival kiln__follow(const kiln__route *route, const kiln__launch *launch, char *what) {
  kiln__word frame[KILN__FRAME_WORDS];
  if (!fill_frame(route, launch, (char *)frame)) return KILN__DECLINED;
  if (route->driver.launch) return run_on_gpu(route, launch, (char *)frame);
  return run_on_host(route, launch, frame, what);
}
