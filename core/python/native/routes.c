/* Reads and follows routes, as routes.h describes. */
#include "routes.h"

#include "calls.h"

#include <math.h>
#include <string.h>

enum { GRID_WORDS = 3, FRAME_WORDS = GRID_WORDS + KILN__VALUES_MAX, DRIVER_FUNCTIONS = 6 };

/* Every integer of smaller magnitude is a double too. */
static const int64_t EXACT_LIMIT = INT64_C(1) << 53;
/* A kernel for the processor counts its programs in a long. */
static const double PROGRAMS_LIMIT = 0x1p62;

/* A field of the structure from which a kernel takes its arguments. */
typedef struct {
  int position; /* That of the argument which fills it, or -1 if it keeps the recorded bytes. */
  int offset, code, bits;
  uint64_t divisor; /* A power of two that the value must be a multiple of. */
} field;

struct kiln__route {
  PyObject *given; /* The keywords of _calls.route, which own the next three. */
  const char *name;
  PyObject *error, *known;
  kiln__word function, context;
  uint64_t context_id;
  unsigned block[3], shared;
  kiln__driver driver;
  size_t frame_size;
  kiln__word frame[FRAME_WORDS];
  int count;
  field fields[];
};

static void free_route(PyObject *capsule) {
  kiln__route *self = PyCapsule_GetPointer(capsule, NULL);
  Py_DECREF(self->given);
  PyMem_Free(self);
}

static bool read_fields(kiln__route *self, PyObject *list) {
  for (int i = 0; i < self->count; i++) {
    field *each = &self->fields[i];
    if (!PyArg_Parse(PyList_GetItem(list, i), "(iiiiK)", &each->position, &each->offset,
                     &each->code, &each->bits, &each->divisor))
      return false;
  }
  return true;
}

static bool read_route(kiln__route *self, PyObject *given, PyObject *named) {
  static char *keywords[] = {"name",   "error", "known",  "function", "frame",      "fields",
                             "driver", "block", "shared", "context",  "context_id", NULL};
  uint64_t driver[DRIVER_FUNCTIONS] = {0};
  PyObject *frame, *fields;
  _Static_assert(sizeof driver == sizeof self->driver, "a driver is a list of addresses");
  if (!PyArg_ParseTupleAndKeywords(given, named, "sOO!KSO!|(KKKKKK)(III)IKK", keywords, &self->name,
                                   &self->error, &PyDict_Type, &self->known,
                                   &self->function.integer, &frame, &PyList_Type, &fields,
                                   &driver[0], &driver[1], &driver[2], &driver[3], &driver[4],
                                   &driver[5], &self->block[0], &self->block[1], &self->block[2],
                                   &self->shared, &self->context.integer, &self->context_id))
    return false;
  self->frame_size = (size_t)PyBytes_Size(frame);
  if (self->frame_size > sizeof self->frame) return false;
  memcpy(&self->driver, driver, sizeof driver);
  memcpy(self->frame, PyBytes_AsString(frame), self->frame_size);
  return read_fields(self, fields);
}

PyObject *kiln__new_route(PyObject *module, PyObject *given, PyObject *named) {
  (void)module;
  PyObject *fields = named ? PyDict_GetItemString(named, "fields") : NULL;
  Py_ssize_t count = PyObject_Size(fields);
  if (count < 0) return NULL;
  if (count > KILN__VALUES_MAX) return Py_NewRef(Py_None);
  kiln__route *self = PyMem_Calloc(1, sizeof *self + (size_t)count * sizeof(field));
  if (!self) return PyErr_NoMemory();
  self->count = (int)count;
  self->given = read_route(self, given, named) ? PyDict_Copy(named) : NULL;
  PyObject *capsule = self->given ? PyCapsule_New(self, NULL, free_route) : NULL;
  if (capsule) return capsule;
  Py_XDECREF(self->given);
  PyMem_Free(self);
  return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

const kiln__driver *kiln__driver_of(const kiln__route *route) {
  return &route->driver;
}

PyObject *kiln__known_arguments(const kiln__route *route) {
  return route->known;
}

static bool fits_integer(const field *to, const kiln__argument *argument) {
  if (argument->form == KILN__UNSIGNED) return to->code == DL_UINT && to->bits == 64;
  return argument->form == KILN__SIGNED &&
         kiln__integer_fits((int64_t)argument->word.integer, to->code, to->bits);
}

static bool to_float(const field *to, const kiln__argument *argument, kiln__word *word) {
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

static bool store(const field *to, const kiln__argument *argument, char *frame) {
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
    const field *each = &route->fields[i];
    if (each->position < 0 || each->position >= launch->count) continue;
    const kiln__argument *argument = &launch->arguments[each->position];
    if (argument->form != KILN__ABSENT && !store(each, argument, frame)) return false;
    unpassed -= argument->form == KILN__ADDRESS;
  }
  return unpassed == 0;
}

bool kiln__current_context(const kiln__driver *driver, uint64_t *id) {
  if (driver->context_id) return driver->context_id(NULL, id) == 0;
  int index = 0;
  bool ok = driver->get_device(&index) == 0;
  *id = (uint64_t)index;
  return ok;
}

/* A context is known by its id, because its address may be reused once it is destroyed. */
static bool enter(const kiln__route *route) {
  const kiln__driver *driver = &route->driver;
  uint64_t id;
  if (!driver->context_id) return driver->set_device((int)route->context_id) == 0;
  return driver->context_id(route->context.pointer, &id) == 0 && id == route->context_id &&
         driver->push(route->context.pointer) == 0;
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
  int status =
      route->driver.launch(route->function.pointer, grid[0], grid[1], grid[2], block[0], block[1],
                           block[2], route->shared, launch->stream, addresses, NULL);
  if (!is_current) leave(&route->driver, launch->current);
  return status == 0;
}

static bool run_on_gpu(const kiln__route *route, const kiln__launch *launch, kiln__word *frame) {
  if (!launch->grid[0] || !launch->grid[1] || !launch->grid[2]) return true;
  PyThreadState *thread = PyEval_SaveThread();
  bool is_queued = queue(route, launch, (char *)frame);
  PyEval_RestoreThread(thread);
  return is_queued;
}

/* The function takes the address of the frame, which begins with the grid. */
static bool run_on_host(const kiln__route *route, const kiln__launch *launch, kiln__word *frame) {
  if ((double)launch->grid[0] * launch->grid[1] * launch->grid[2] >= PROGRAMS_LIMIT) return false;
  for (int i = 0; i < GRID_WORDS; i++) frame[i].integer = launch->grid[i];
  kiln__target target = {.address = (void *)route->function.pointer};
  kiln__word registers[KILN__WORDS];
  registers->pointer = frame;
  return kiln__run(&target, registers, route->name, route->error);
}

bool kiln__follow(const kiln__route *route, const kiln__launch *launch) {
  kiln__word frame[FRAME_WORDS];
  if (!fill_frame(route, launch, (char *)frame)) return false;
  return (route->driver.launch ? run_on_gpu : run_on_host)(route, launch, frame);
}
