/* Reads the arguments of a launch and their traits, as traits.h describes. */
#include "traits.h"

#include <string.h>

static PyTypeObject *resource_type;

static int init_resource(PyObject *object, PyObject *given, PyObject *named) {
  kiln__resource *self = (kiln__resource *)object;
  kiln__word flag;
  (void)named;
  if (!PyArg_ParseTuple(given, "KKKp", &self->identity, &self->handle, &flag.integer,
                        &self->is_buffer))
    return -1;
  self->is_freed = flag.pointer;
  return 0;
}

bool kiln__add_resource_type(PyObject *module) {
  static PyType_Slot slots[] = {{Py_tp_init, (void *)init_resource}, {0, NULL}};
  static PyType_Spec spec = {"kiln._calls.Resource", sizeof(kiln__resource), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
  resource_type = (PyTypeObject *)PyType_FromSpec(&spec);
  return resource_type && PyModule_AddType(module, resource_type) == 0;
}

bool kiln__is_resource(PyObject *value) {
  return PyObject_TypeCheck(value, resource_type);
}

void kiln__start_traits(kiln__traits *traits) {
  traits->key.size = 0; /* The arrays are left uninitialised, because they are large. */
  traits->gpu = -1;
  traits->type_count = 0;
  traits->view_count = 0;
  traits->array_count = 0;
  traits->buffer_count = 0;
  traits->producer = NULL;
}

void kiln__release_traits(kiln__traits *traits) {
  while (traits->view_count) kiln__release_view(&traits->views[--traits->view_count]);
}

static PyObject *type_of(PyObject *value) {
  return (PyObject *)Py_TYPE(value);
}

/* Starts a value's record. An immutable object stands there itself, in place of its type. */
static kiln__record start_record(kiln__traits *traits, int position, PyObject *type) {
  traits->types[traits->type_count++] = type;
  return (kiln__record){.type = (uintptr_t)type, .position = (uint8_t)position};
}

/* Changes the type of the record that was started last. */
static void change_type(kiln__traits *traits, kiln__record *record, PyObject *type) {
  traits->types[traits->type_count - 1] = type;
  record->type = (uintptr_t)type;
}

bool kiln__add_type(kiln__traits *traits, int position, PyObject *value) {
  kiln__record record = start_record(traits, position, type_of(value));
  return kiln__key_record(&traits->key, &record);
}

/* Clears an exception that is about the value, because Lua's route has better words for it. */
static bool leave_to_lua(void) {
  if (PyErr_ExceptionMatches(PyExc_TypeError) || PyErr_ExceptionMatches(PyExc_ValueError) ||
      PyErr_ExceptionMatches(PyExc_BufferError) || PyErr_ExceptionMatches(PyExc_OverflowError))
    PyErr_Clear();
  return false;
}

static bool read_integer(PyObject *value, kiln__argument *argument) {
  int overflow;
  argument->word.integer = (uint64_t)PyLong_AsLongLongAndOverflow(value, &overflow);
  argument->form = overflow ? KILN__UNSIGNED : KILN__SIGNED;
  if (!overflow) return true;
  argument->word.integer = PyLong_AsUnsignedLongLong(value);
  return !PyErr_Occurred() || leave_to_lua();
}

/* Reads one of NumPy's scalars from its memory. */
static bool read_scalar(const dl_tensor *scalar, kiln__argument *argument) {
  int code = scalar->type.code;
  int bits = scalar->type.bits;
  kiln__word word = {0};
  if (bits == 0 || bits > 64) return false;
  memcpy(&word, scalar->data, (size_t)bits / 8);
  if (code == DL_FLOAT) {
    *argument = (kiln__argument){KILN__REAL, {.wide = bits == 32 ? word.narrow : word.wide}};
    return bits >= 32;
  }
  int spare = 64 - bits;
  if (code == DL_INT) word.integer = (uint64_t)((int64_t)(word.integer << spare) >> spare);
  bool is_large = code == DL_UINT && word.integer > INT64_MAX;
  *argument = (kiln__argument){is_large ? KILN__UNSIGNED : KILN__SIGNED, word};
  return code == DL_INT || code == DL_UINT || code == DL_BOOL;
}

static bool add_text(kiln__traits *traits, kiln__record record, PyObject *value) {
  Py_ssize_t size;
  const char *text = PyUnicode_AsUTF8AndSize(value, &size);
  return text ? kiln__key_text(&traits->key, record, text, (size_t)size) : leave_to_lua();
}

static bool add_resource(kiln__traits *traits, kiln__record record, const kiln__resource *resource,
                         kiln__argument *argument) {
  if (!resource->is_freed || *resource->is_freed) return false;
  if (resource->is_buffer) traits->buffers[traits->buffer_count++] = (PyObject *)resource;
  return kiln__key_address(&traits->key, record, resource->handle, argument) &&
         kiln__key_bytes(&traits->key, &resource->identity, sizeof resource->identity);
}

static bool add_memory(kiln__traits *traits, kiln__record record, const kiln__buffer_view *view,
                       kiln__argument *argument) {
  if (traits->takes_strides) record.flags |= KILN__IS_STRIDED;
  if (view->is_read_only) record.flags |= KILN__IS_READ_ONLY;
  if (!kiln__key_tensor(&traits->key, record, &view->tensor, argument)) return false;
  if (traits->gpu < 0 && kiln__is_on_gpu(view)) traits->gpu = view->tensor.device_id;
  bool is_strided = record.flags & KILN__IS_STRIDED;
  return is_strided ? kiln__has_whole_strides(view) : kiln__is_contiguous(view);
}

PyObject *kiln__unwrap_strided(PyObject *value) {
  static const char MARK[] = "\0strided";
  PyObject *key, *wrapped;
  Py_ssize_t at = 0, size = 0;
  if (!PyDict_CheckExact(value) || PyDict_Size(value) != 1) return NULL;
  PyDict_Next(value, &at, &key, &wrapped);
  const char *text = PyUnicode_AsUTF8AndSize(key, &size);
  if (!text) PyErr_Clear();
  return text && size == sizeof MARK - 1 && memcmp(text, MARK, sizeof MARK) == 0 ? wrapped : NULL;
}

/* An array of no dimensions may look like a scalar, but it claims to be a sequence. */
static bool is_number(PyObject *value, const kiln__buffer_view *view) {
  return kiln__is_scalar(view) && !PySequence_Check(value);
}

/* Adds a value that is none of Python's own numbers and strings. */
static bool add_object(kiln__traits *traits, kiln__record record, PyObject *value, bool is_exact,
                       kiln__argument *argument) {
  PyObject *wrapped = kiln__unwrap_strided(value);
  if (wrapped) {
    value = wrapped;
    change_type(traits, &record, type_of(value));
    record.flags = KILN__IS_STRIDED;
  }
  if (kiln__is_resource(value))
    return add_resource(traits, record, (const kiln__resource *)value, argument);
  kiln__buffer_view *view = &traits->views[traits->view_count];
  if (!kiln__get_launch_view(value, view)) return PyErr_Occurred() && leave_to_lua();
  traits->view_count++;
  if (kiln__takes_stream(view)) traits->arrays[traits->array_count++] = value;
  if (!traits->producer && kiln__has_work_stream(view)) traits->producer = view;
  if (!is_number(value, view)) return !is_exact && add_memory(traits, record, view, argument);
  return !wrapped && read_scalar(&view->tensor, argument) &&
         kiln__key_number(&traits->key, record, is_exact, argument);
}

bool kiln__add_argument(kiln__traits *traits, int position, PyObject *value, bool is_exact,
                        kiln__argument *argument) {
  kiln__record record = start_record(traits, position, type_of(value));
  if (PyLong_Check(value))
    return read_integer(value, argument) &&
           kiln__key_number(&traits->key, record, is_exact, argument);
  if (PyFloat_Check(value)) {
    *argument = (kiln__argument){KILN__REAL, {.wide = PyFloat_AsDouble(value)}};
    return kiln__key_number(&traits->key, record, is_exact, argument);
  }
  if (value == Py_None) {
    *argument = (kiln__argument){KILN__NONE, {0}};
    return kiln__key_record(&traits->key, &record);
  }
  if (PyUnicode_CheckExact(value)) {
    *argument = (kiln__argument){KILN__CONSTANT, {0}};
    return add_text(traits, record, value);
  }
  if (is_exact && traits->immutable && PyObject_IsInstance(value, traits->immutable) == 1) {
    *argument = (kiln__argument){KILN__CONSTANT, {0}};
    change_type(traits, &record, value);
    return kiln__key_record(&traits->key, &record);
  }
  return add_object(traits, record, value, is_exact, argument);
}

/* Reads one of NumPy's integers. */
static bool read_integer_scalar(PyObject *value, kiln__argument *argument) {
  kiln__buffer_view view;
  if (!PyObject_CheckBuffer(value)) return false;
  if (!kiln__get_view(value, &view)) return PyErr_Occurred() && leave_to_lua();
  bool ok = is_number(value, &view) && view.tensor.type.code <= DL_UINT &&
            read_scalar(&view.tensor, argument);
  kiln__release_view(&view);
  return ok;
}

static bool read_extent(PyObject *value, uint32_t *extent) {
  kiln__argument number;
  if (!(PyLong_CheckExact(value) ? read_integer : read_integer_scalar)(value, &number))
    return false;
  *extent = (uint32_t)number.word.integer;
  return number.word.integer <= UINT32_MAX;
}

bool kiln__read_extents(PyObject *value, uint32_t extents[3]) {
  extents[1] = extents[2] = 1;
  if (!PyTuple_CheckExact(value) && !PyList_CheckExact(value)) return read_extent(value, extents);
  Py_ssize_t count = PySequence_Size(value);
  bool ok = count >= 1 && count <= 3;
  for (Py_ssize_t i = 0; ok && i < count; i++) {
    PyObject *item = PySequence_GetItem(value, i);
    ok = item && read_extent(item, &extents[i]);
    Py_XDECREF(item);
  }
  return ok;
}
