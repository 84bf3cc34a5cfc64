/* Converts arguments, as arguments.h describes. Each `reject` function sets an exception and
 * returns false. */
#include "arguments.h"

#include "calls.h"

#include <math.h>
#include <stdio.h>

/* A list of tensors. The array of addresses that the function gets follows `views`. */
struct kiln__view_list {
  Py_ssize_t count;
  kiln__buffer_view views[];
};

static bool reject(PyObject *error, const kiln__parameter *parameter, const char *given) {
  PyErr_Format(error, "%s cannot be %s", parameter->label, given);
  return false;
}

static bool reject_type(const kiln__parameter *parameter, PyObject *value) {
  PyErr_Clear();
  PyObject *name = PyType_GetName(Py_TYPE(value));
  if (name) PyErr_Format(PyExc_TypeError, "%s cannot be of type %U", parameter->label, name);
  Py_XDECREF(name);
  return false;
}

static bool reject_size(const kiln__parameter *parameter, PyObject *value) {
  PyErr_Clear();
  PyErr_Format(PyExc_OverflowError, "%s cannot hold %R", parameter->label, value);
  return false;
}

static bool reject_elements(const kiln__parameter *parameter, dl_type type) {
  static const char *const NAMES[] = {"int",    "uint",    "float", "handle",
                                      "bfloat", "complex", "bool"};
  char given[64] = "memory of another type or byte order";
  if (type.code <= DL_BOOL)
    snprintf(given, sizeof given, "memory of %s%.0d", NAMES[type.code],
             type.code == DL_BOOL ? 0 : type.bits);
  return reject(PyExc_TypeError, parameter, given);
}

static bool read_unsigned(PyObject *value, uint64_t *integer) {
  PyObject *exact = PyNumber_Index(value);
  *integer = exact ? PyLong_AsUnsignedLongLong(exact) : 0;
  Py_XDECREF(exact);
  return !PyErr_Occurred();
}

/* NumPy's bool is not an integer, so its value is read from its memory. */
static bool to_boolean(const kiln__parameter *parameter, PyObject *value, kiln__word *word) {
  kiln__buffer_view view;
  PyErr_Clear();
  if (!kiln__get_view(value, &view)) return reject_type(parameter, value);
  bool is_boolean = kiln__is_scalar(&view) && view.tensor.type.code == DL_BOOL;
  if (is_boolean) word->integer = *(const bool *)view.tensor.data;
  kiln__release_view(&view);
  return is_boolean || reject_type(parameter, value);
}

static bool to_integer(const kiln__parameter *parameter, PyObject *value, kiln__word *word) {
  int overflow;
  int bits = parameter->code == DL_BOOL ? 1 : parameter->bits;
  long long integer = PyLong_AsLongLongAndOverflow(value, &overflow);
  if (integer == -1 && PyErr_Occurred()) {
    if (!PyErr_ExceptionMatches(PyExc_TypeError)) return false;
    return bits == 1 ? to_boolean(parameter, value, word) : reject_type(parameter, value);
  }
  word->integer = (uint64_t)integer;
  bool fits = overflow
                  ? parameter->code == DL_UINT && bits == 64 && read_unsigned(value, &word->integer)
                  : kiln__integer_fits(integer, parameter->code, bits);
  return fits || reject_size(parameter, value);
}

/* NumPy would convert such a number to a float, and drop its imaginary part. */
static bool is_complex(PyObject *value) {
  kiln__buffer_view view;
  if (!PyObject_CheckBuffer(value) || PyFloat_Check(value)) return false;
  if (!kiln__get_view(value, &view)) {
    PyErr_Clear();
    return false;
  }
  bool has_two_parts = view.tensor.type.code == DL_COMPLEX;
  kiln__release_view(&view);
  return has_two_parts;
}

static bool to_float(const kiln__parameter *parameter, PyObject *value, kiln__word *word) {
  if (!PyFloat_CheckExact(value) && is_complex(value)) return reject_type(parameter, value);
  double number = PyFloat_AsDouble(value);
  word->wide = number;
  if (parameter->bits == 32) word->narrow = (float)number;
  if (parameter->bits == 32 && isinf(word->narrow) && !isinf(number))
    return reject_size(parameter, value);
  if (number != -1 || !PyErr_Occurred()) return true;
  return PyErr_ExceptionMatches(PyExc_TypeError) && reject_type(parameter, value);
}

/* Whether memory's type of element suits a parameter. Signed and unsigned bytes are
 * interchangeable. */
static bool has_elements(const kiln__parameter *parameter, dl_type type) {
  bool are_bytes = type.bits == 8 && type.code <= DL_UINT && parameter->code <= DL_UINT;
  bool is_alike = type.lanes == 1 && (type.code == parameter->code || are_bytes);
  return !parameter->bits || (type.bits == parameter->bits && is_alike);
}

static bool check_memory(const kiln__parameter *parameter, const kiln__buffer_view *view,
                         const void *at) {
  if (!kiln__is_on_host(view))
    return reject(PyExc_ValueError, parameter, "a device's memory: the function runs on the host");
  if (kiln__is_scalar(view) && !parameter->bits)
    return reject(PyExc_TypeError, parameter, "a scalar: give an array, or an address as an int");
  if (!has_elements(parameter, view->tensor.type))
    return reject_elements(parameter, view->tensor.type);
  if (view->is_read_only && !parameter->is_const)
    return reject(PyExc_ValueError, parameter, "read-only memory");
  if (!kiln__is_contiguous(view))
    return reject(PyExc_ValueError, parameter, "memory that is not contiguous, row by row");
  if (parameter->bits && ((uintptr_t)at & (uintptr_t)(parameter->bits / 8 - 1)))
    return reject(PyExc_ValueError, parameter, "memory that is not aligned to its elements");
  return true;
}

/* Accepts None, an address as an int, a ctypes pointer, or memory. It leaves `view` fit to be
 * released in every case. */
static bool to_pointer(const kiln__parameter *parameter, PyObject *value, kiln__word *word,
                       kiln__buffer_view *view) {
  view->buffer.obj = NULL;
  view->capsule = NULL;
  view->exchanged = NULL;
  word->integer = 0;
  if (value == Py_None) return true;
  if (PyLong_CheckExact(value))
    return read_unsigned(value, &word->integer) || reject_size(parameter, value);
  if (!kiln__get_view(value, view)) {
    *view = (kiln__buffer_view){0};
    return !PyErr_Occurred() && reject_type(parameter, value);
  }
  word->integer = (uintptr_t)view->tensor.data + view->tensor.byte_offset;
  if (!kiln__holds_address(view)) return check_memory(parameter, view, word->pointer);
  word->pointer = *(void *const *)word->pointer;
  return true;
}

static bool fill_list(const kiln__parameter *parameter, PyObject *tuple, kiln__word *word,
                      kiln__held_views *held) {
  Py_ssize_t count = PyTuple_Size(tuple);
  size_t size = (size_t)count * (sizeof(kiln__buffer_view) + sizeof(kiln__word));
  struct kiln__view_list *list = PyMem_Malloc(sizeof *list + size);
  if (!list) return PyErr_NoMemory();
  kiln__word *addresses = (kiln__word *)(list->views + count);
  bool ok = true;
  held->lists[held->list_count++] = list;
  word->pointer = addresses;
  list->count = 0;
  for (Py_ssize_t i = 0; ok && i < count; i++) {
    ok = to_pointer(parameter, PyTuple_GetItem(tuple, i), &addresses[i], &list->views[i]);
    list->count++;
  }
  return ok;
}

/* Accepts a list of what to_pointer accepts, or memory that holds the addresses themselves. */
static bool to_pointers(const kiln__parameter *parameter, PyObject *value, kiln__word *word,
                        kiln__held_views *held) {
  if (!PyList_Check(value) && !PyTuple_Check(value)) {
    kiln__parameter addresses = {
        .label = parameter->label, .depth = 1, .code = DL_UINT, .bits = 64};
    return to_pointer(&addresses, value, word, &held->views[held->view_count++]);
  }
  PyObject *tuple = PySequence_Tuple(value);
  bool ok = tuple && fill_list(parameter, tuple, word, held);
  Py_XDECREF(tuple);
  return ok;
}

bool kiln__convert(const kiln__parameter *parameter, PyObject *value, kiln__word *word,
                   kiln__held_views *held) {
  if (parameter->depth == 0)
    return (parameter->code == DL_FLOAT ? to_float : to_integer)(parameter, value, word);
  if (parameter->depth > 1) return to_pointers(parameter, value, word, held);
  return to_pointer(parameter, value, word, &held->views[held->view_count++]);
}

void kiln__release_views(kiln__held_views *held) {
  while (held->view_count) kiln__release_view(&held->views[--held->view_count]);
  while (held->list_count) {
    struct kiln__view_list *list = held->lists[--held->list_count];
    while (list->count) kiln__release_view(&list->views[--list->count]);
    PyMem_Free(list);
  }
}
