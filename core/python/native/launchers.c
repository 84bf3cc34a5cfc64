/* Finds and learns the routes of a kernel's launches, as launchers.h describes. */
#include "launchers.h"

#include "routes.h"
#include "traits.h"

#include <string.h>

/* The positions of a launch's values. The kernel's own arguments follow its options. */
enum { DEVICE, STREAM, GRID, BLOCK, SHARED, FIRST_ARGUMENT };
static const char *const OPTIONS[] = {"device", "stream", "grid", "block", "shared"};

enum { ARGUMENTS_MAX = KILN__VALUES_MAX - FIRST_ARGUMENT };

typedef struct {
  PyObject base;
  PyObject *routes; /* Capsules of routes, by the keys of their traits. */
  /* Each type whose address is in a key, by that address, which must not be reused. */
  PyObject *types;
  PyObject *positions; /* The position of the value that each keyword gives. */
  PyObject *names;     /* A tuple of the names of the parameters. */
  PyObject *place;     /* The function that works out a launch's device and stream. */
  PyObject *immutable; /* This and the next are as in kiln__traits. */
  bool takes_strides;
  Py_ssize_t count;               /* How many arguments may be given by position. */
  const volatile bool *is_hooked; /* Lua sets this while the kernel has hooks to call. */
  kiln__driver driver;            /* It is known from the first route. */
  bool is_exact[KILN__VALUES_MAX];
} launcher;

/* A call as Python makes it. */
typedef struct {
  PyObject *grid; /* What the kernel was indexed with, or NULL. */
  PyObject *const *given;
  Py_ssize_t count;
  PyObject *keywords; /* The names of the values that follow the first `count`, or NULL. */
} call;

/* A call that has been read. */
typedef struct {
  int count; /* The values from here on are absent. */
  PyObject *values[KILN__VALUES_MAX];
  kiln__argument arguments[KILN__VALUES_MAX];
  size_t arguments_size; /* How much of the key is about arguments, and not about the place. */
  kiln__launch launch;
  kiln__traits traits;
} reading;

/* Puts each value at its position. */
static bool bind(const launcher *self, const call *made, reading *read) {
  if (made->count > self->count) return false;
  for (int i = 0; i < FIRST_ARGUMENT; i++) read->values[i] = NULL;
  read->values[GRID] = made->grid;
  read->count = FIRST_ARGUMENT;
  for (Py_ssize_t i = 0; i < made->count; i++) read->values[read->count++] = made->given[i];
  Py_ssize_t named = made->keywords ? PyTuple_Size(made->keywords) : 0;
  for (Py_ssize_t i = 0; i < named; i++) {
    PyObject *found = PyDict_GetItem(self->positions, PyTuple_GetItem(made->keywords, i));
    if (!found) return false;
    long position = PyLong_AsLong(found);
    while (read->count <= position) read->values[read->count++] = NULL;
    if (read->values[position]) return false;
    read->values[position] = made->given[made->count + i];
  }
  return read->values[GRID] != NULL;
}

static bool read_arguments(const launcher *self, reading *read) {
  kiln__traits *traits = &read->traits;
  PyObject **values = read->values;
  uint32_t block[3];
  if (PyCallable_Check(values[GRID]) && !kiln__add_type(traits, GRID, values[GRID])) return false;
  if (values[BLOCK] &&
      !(kiln__read_extents(values[BLOCK], block) && kiln__add_type(traits, BLOCK, values[BLOCK]) &&
        kiln__key_bytes(&traits->key, block, sizeof block)))
    return false;
  for (int i = SHARED; i < read->count; i++) {
    read->arguments[i].form = KILN__ABSENT;
    if (values[i] &&
        !kiln__add_argument(traits, i, values[i], self->is_exact[i], &read->arguments[i]))
      return false;
  }
  read->arguments_size = traits->key.size;
  read->launch.arguments = read->arguments + FIRST_ARGUMENT;
  read->launch.count = read->count - FIRST_ARGUMENT;
  return true;
}

/* Reads the tuple that `place` returns. A raw stream is an integer, which must not be negative. */
static bool read_chosen_place(reading *read, PyObject *place) {
  PyObject *given = PyTuple_GetItem(place, 1);
  PyObject *stream = given == Py_None ? PyTuple_GetItem(place, 2) : given;
  kiln__argument *handle = &read->arguments[STREAM];
  if (!kiln__add_argument(&read->traits, DEVICE, PyTuple_GetItem(place, 0), true,
                          &read->arguments[DEVICE]) ||
      !kiln__add_argument(&read->traits, STREAM, stream, false, handle))
    return false;
  read->launch.stream = handle->word.pointer;
  bool is_negative = handle->form == KILN__SIGNED && (int64_t)handle->word.integer < 0;
  return !is_negative && handle->form != KILN__REAL;
}

static PyObject *tuple_of(PyObject *const *items, int count) {
  PyObject *tuple = PyTuple_New(count);
  for (int i = 0; tuple && i < count; i++) PyTuple_SetItem(tuple, i, Py_NewRef(items[i]));
  return tuple;
}

/* Has `place` choose the device and the stream. The launch's stream is the work stream so far. */
static bool ask_place(const launcher *self, reading *read, PyObject *device, PyObject *stream) {
  const kiln__traits *traits = &read->traits;
  bool has_work = traits->producer && stream == Py_None;
  PyObject *gpu = traits->gpu < 0 ? Py_NewRef(Py_None) : PyLong_FromLong(traits->gpu);
  PyObject *work = has_work ? PyLong_FromVoidPtr((void *)read->launch.stream) : Py_NewRef(Py_None);
  PyObject *arrays = tuple_of(traits->arrays, traits->array_count);
  PyObject *buffers = tuple_of(traits->buffers, stream == Py_None ? traits->buffer_count : 0);
  PyObject *place = NULL;
  if (gpu && work && arrays && buffers)
    place =
        PyObject_CallFunctionObjArgs(self->place, gpu, device, stream, work, arrays, buffers, NULL);
  bool ok = place && read_chosen_place(read, place);
  PyObject *owned[] = {gpu, work, arrays, buffers, place};
  for (size_t i = 0; i < sizeof owned / sizeof(PyObject *); i++) Py_XDECREF(owned[i]);
  return ok;
}

static bool has_torch(void) {
  static PyObject *name;
  if (!name) name = PyUnicode_InternFromString("torch");
  return !name || PyDict_GetItem(PyImport_GetModuleDict(), name);
}

/* Whether `place`, given no stream, would only return the device as it is, with the work stream or,
 * if there is no PyTorch, the default stream. */
static bool has_plain_place(const kiln__traits *traits, PyObject *device) {
  if (traits->array_count || !(device == Py_None || kiln__is_resource(device))) return false;
  return traits->producer ? traits->buffer_count == 0 : !has_torch();
}

/* Adds what Lua's choice of a device depends on: the options, and the thread's context. */
static bool read_place(const launcher *self, reading *read) {
  PyObject *device = read->values[DEVICE] ? read->values[DEVICE] : Py_None;
  PyObject *stream = read->values[STREAM] ? read->values[STREAM] : Py_None;
  bool has_options = device != Py_None || stream != Py_None;
  const kiln__buffer_view *producer = read->traits.producer;
  void *work = NULL;
  if (!self->driver.launch) return !has_options && read->traits.gpu < 0;
  if (producer && stream == Py_None && !kiln__get_work_stream(producer, &work)) return false;
  read->launch.stream = work;
  bool is_plain = stream == Py_None && has_plain_place(&read->traits, device);
  if (is_plain && has_options &&
      !kiln__add_argument(&read->traits, DEVICE, device, true, &read->arguments[DEVICE]))
    return false;
  if (!is_plain && !ask_place(self, read, device, stream)) return false;
  return kiln__key_place(&read->traits.key, &self->driver, &read->launch) &&
         read->launch.current != KILN__NO_CONTEXT;
}

static PyObject *key_of(const kiln__traits *traits) {
  return PyBytes_FromStringAndSize(traits->key.bytes, (Py_ssize_t)traits->key.size);
}

/* Calls a grid function, with a dictionary of all the arguments. */
static PyObject *compute_grid(const launcher *self, PyObject *known, const reading *read) {
  PyObject *named = PyDict_Copy(known);
  for (int i = FIRST_ARGUMENT; named && i < read->count; i++) {
    if (!read->values[i]) continue;
    PyObject *name = PyTuple_GetItem(self->names, i - FIRST_ARGUMENT);
    PyObject *wrapped = kiln__unwrap_strided(read->values[i]);
    if (PyDict_SetItem(named, name, wrapped ? wrapped : read->values[i]) < 0) Py_CLEAR(named);
  }
  PyObject *grid = named ? PyObject_CallFunctionObjArgs(read->values[GRID], named, NULL) : NULL;
  Py_XDECREF(named);
  return grid;
}

/* Makes the launch if it has a route. What a grid function returns is left in `computed`. */
static bool try_route(const launcher *self, reading *read, PyObject **computed) {
  if (!read_place(self, read)) return false;
  PyObject *key = key_of(&read->traits);
  /* Another thread, or the grid function, may make the launcher forget the route. */
  PyObject *capsule = key ? Py_XNewRef(PyDict_GetItem(self->routes, key)) : NULL;
  Py_XDECREF(key);
  if (!capsule) return false;
  const kiln__python_route *route = PyCapsule_GetPointer(capsule, NULL);
  PyObject *grid = read->values[GRID];
  if (PyCallable_Check(grid)) grid = *computed = compute_grid(self, route->known, read);
  bool is_launched = grid && kiln__read_extents(grid, read->launch.grid) &&
                     kiln__follow_for_python(route, &read->launch);
  Py_DECREF(capsule);
  return is_launched;
}

/* Calls `_launch` with the call's values, and returns its route or None. */
static PyObject *launch_in_lua(launcher *self, const call *made) {
  Py_ssize_t first = made->grid ? 1 : 0;
  Py_ssize_t named = made->keywords ? PyTuple_Size(made->keywords) : 0;
  PyObject *method = PyObject_GetAttrString(&self->base, "_launch");
  PyObject *listed = method ? PyTuple_New(first + made->count) : NULL;
  PyObject *keywords = listed ? PyDict_New() : NULL;
  if (keywords && first) PyTuple_SetItem(listed, 0, Py_NewRef(made->grid));
  for (Py_ssize_t i = 0; keywords && i < made->count; i++)
    PyTuple_SetItem(listed, first + i, Py_NewRef(made->given[i]));
  for (Py_ssize_t i = 0; keywords && i < named; i++) {
    PyObject *name = PyTuple_GetItem(made->keywords, i);
    if (PyDict_SetItem(keywords, name, made->given[made->count + i]) < 0) Py_CLEAR(keywords);
  }
  PyObject *route = keywords ? PyObject_Call(method, listed, keywords) : NULL;
  Py_XDECREF(method);
  Py_XDECREF(listed);
  Py_XDECREF(keywords);
  return route;
}

/* Stores a value under a key, and releases the key. The key is NULL if making it has failed. */
static bool put(PyObject *dictionary, PyObject *key, PyObject *value) {
  bool ok = key && PyDict_SetItem(dictionary, key, value) == 0;
  Py_XDECREF(key);
  return ok;
}

/* A kernel that has no room for the route forgets all its others. */
static void keep_route(launcher *self, const kiln__traits *traits, PyObject *capsule) {
  if (PyDict_Size(self->routes) >= KILN__ROUTES_MAX) {
    PyDict_Clear(self->routes);
    PyDict_Clear(self->types);
  }
  for (int i = 0; i < traits->type_count; i++) {
    PyObject *type = traits->types[i];
    if (!put(self->types, PyLong_FromVoidPtr(type), type)) return;
  }
  put(self->routes, key_of(traits), capsule);
}

/* Keeps the route that Lua has just taken. The call is read again, because the driver may not have
 * been known before. If an argument has changed meanwhile, the traits that Lua saw are unknown. */
static void learn(launcher *self, reading *read, PyObject *capsule) {
  const kiln__python_route *route = PyCapsule_GetPointer(capsule, NULL);
  size_t size = read->arguments_size;
  char before[KILN__KEY_MAX];
  if (!route) return;
  self->driver = route->route.driver;
  memcpy(before, read->traits.key.bytes, size);
  kiln__start_traits(&read->traits);
  if (read_arguments(self, read) && read->arguments_size == size &&
      memcmp(before, read->traits.key.bytes, size) == 0 && read_place(self, read))
    keep_route(self, &read->traits, capsule);
  kiln__release_traits(&read->traits);
}

static PyObject *dispatch(launcher *self, call made) {
  reading read;
  PyObject *computed = NULL;
  read.traits.immutable = self->immutable;
  read.traits.takes_strides = self->takes_strides;
  kiln__start_traits(&read.traits);
  bool may_route = self->routes && !(self->is_hooked && *self->is_hooked);
  bool is_read = may_route && bind(self, &made, &read) && read_arguments(self, &read);
  bool is_launched = is_read && try_route(self, &read, &computed);
  kiln__release_traits(&read.traits);
  if (!is_launched && !PyErr_Occurred()) {
    if (computed) made.grid = computed; /* A grid function is called only once. */
    PyObject *route = launch_in_lua(self, &made);
    if (route && route != Py_None && is_read) learn(self, &read, route);
    is_launched = route && !PyErr_Occurred();
    Py_XDECREF(route);
  }
  Py_XDECREF(computed);
  return is_launched ? Py_NewRef(Py_None) : NULL;
}

static PyObject *launch(PyObject *self, PyObject *const *given, Py_ssize_t count,
                        PyObject *keywords) {
  return dispatch((launcher *)self, (call){NULL, given, count, keywords});
}

static PyObject *launch_indexed(PyObject *pair, PyObject *const *given, Py_ssize_t count,
                                PyObject *keywords) {
  launcher *self = (launcher *)PyTuple_GetItem(pair, 0);
  return dispatch(self, (call){PyTuple_GetItem(pair, 1), given, count, keywords});
}

/* Implements `kernel[grid]`. */
static PyObject *subscript(PyObject *self, PyObject *grid) {
  static PyMethodDef method = {"launch", (PyCFunction)(void (*)(void))launch_indexed,
                               METH_FASTCALL | METH_KEYWORDS, "Launches a kernel over a grid."};
  PyObject *pair = PyTuple_Pack(2, self, grid);
  PyObject *function = pair ? PyCFunction_New(&method, pair) : NULL;
  Py_XDECREF(pair);
  return function;
}

static bool add_position(launcher *self, PyObject *name, Py_ssize_t position) {
  PyObject *number = name ? PyLong_FromSsize_t(position) : NULL;
  bool ok = number && PyDict_SetItem(self->positions, name, number) == 0;
  Py_XDECREF(number);
  return ok;
}

/* Sets up a launcher that takes the first `option_count` options. A parameter takes precedence over
 * an option of the same name. */
static int set_up(launcher *self, int option_count, PyObject *place, PyObject *names) {
  if (self->place || PyTuple_Size(names) > ARGUMENTS_MAX) return 0; /* It then has no routes. */
  self->place = Py_NewRef(place);
  self->names = Py_NewRef(names);
  self->positions = PyDict_New();
  self->types = self->positions ? PyDict_New() : NULL;
  bool ok = self->types;
  for (int i = 0; ok && i < option_count; i++) {
    PyObject *name = PyUnicode_InternFromString(OPTIONS[i]);
    ok = add_position(self, name, i);
    Py_XDECREF(name);
  }
  for (Py_ssize_t i = 0; ok && i < PyTuple_Size(names); i++)
    ok = add_position(self, PyTuple_GetItem(names, i), FIRST_ARGUMENT + i);
  self->routes = ok ? PyDict_New() : NULL;
  return self->routes ? 0 : -1;
}

static int init_launcher(PyObject *object, PyObject *given, PyObject *named) {
  launcher *self = (launcher *)object;
  PyObject *place;
  (void)named;
  PyObject *names = PyArg_ParseTuple(given, "O", &place) ? PyTuple_New(0) : NULL;
  self->count = ARGUMENTS_MAX;
  self->is_exact[SHARED] = true;
  int status = names ? set_up(self, FIRST_ARGUMENT, place, names) : -1;
  Py_XDECREF(names);
  return status;
}

static int init_jit_launcher(PyObject *object, PyObject *given, PyObject *named) {
  launcher *self = (launcher *)object;
  PyObject *place, *names, *exact;
  PyObject *immutable = NULL;
  int takes_strides = false;
  kiln__word flag;
  (void)named;
  if (!PyArg_ParseTuple(given, "OO!nOK|O!p", &place, &PyTuple_Type, &names, &self->count, &exact,
                        &flag.integer, &PyTuple_Type, &immutable, &takes_strides))
    return -1;
  if (!self->immutable) self->immutable = Py_XNewRef(immutable);
  self->takes_strides = takes_strides;
  self->is_hooked = flag.pointer;
  for (Py_ssize_t i = 0; i < PyTuple_Size(names) && i < ARGUMENTS_MAX; i++) {
    int is_exact = PySequence_Contains(exact, PyTuple_GetItem(names, i));
    if (is_exact < 0) return -1;
    self->is_exact[FIRST_ARGUMENT + i] = is_exact;
  }
  return set_up(self, GRID, place, names);
}

static int traverse(PyObject *object, visitproc visit, void *arg) {
  const launcher *self = (const launcher *)object;
  PyObject *owned[] = {(PyObject *)Py_TYPE(object), self->types, self->place, self->immutable};
  for (size_t i = 0; i < sizeof owned / sizeof(PyObject *); i++) Py_VISIT(owned[i]);
  return 0;
}

static void free_launcher(PyObject *object) {
  const launcher *self = (const launcher *)object;
  PyTypeObject *type = Py_TYPE(object);
  PyObject *owned[] = {self->routes, self->types, self->positions,
                       self->names,  self->place, self->immutable};
  PyObject_GC_UnTrack(object);
  for (size_t i = 0; i < sizeof owned / sizeof(PyObject *); i++) Py_XDECREF(owned[i]);
  PyObject_GC_Del(object);
  Py_DECREF(type);
}

static bool add_type(PyObject *module, const char *name, initproc init, PyType_Slot own) {
  PyType_Slot slots[] = {{Py_tp_init, (void *)init},
                         {Py_tp_traverse, (void *)traverse},
                         {Py_tp_dealloc, (void *)free_launcher},
                         own,
                         {0, NULL}};
  PyType_Spec spec = {name, sizeof(launcher), 0,
                      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, slots};
  PyObject *type = PyType_FromSpec(&spec);
  bool ok = type && PyModule_AddType(module, (PyTypeObject *)type) == 0;
  Py_XDECREF(type);
  return ok;
}

bool kiln__add_launcher_types(PyObject *module) {
  static PyMethodDef methods[] = {
      {"launch", (PyCFunction)(void (*)(void))launch, METH_FASTCALL | METH_KEYWORDS,
       "launch($self, /, *arguments, device=None, stream=None, **options)\n--\n\n"
       "Launches the kernel with these arguments.\n\n"
       "`device` and `stream` say where it runs, and default to the tensors' device and PyTorch's\n"
       "current stream. The other keywords are the options of a launch in Lua, such as `grid` and\n"
       "`block`."},
      {NULL, NULL, 0, NULL},
  };
  return add_type(module, "kiln._calls.Launcher", init_launcher,
                  (PyType_Slot){Py_tp_methods, methods}) &&
         add_type(module, "kiln._calls.JitLauncher", init_jit_launcher,
                  (PyType_Slot){Py_mp_subscript, (void *)subscript});
}
