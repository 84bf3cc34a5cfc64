#include "arguments.h"

#include <math.h>
#include <stdio.h>

/* Its addresses follow its loans. */
struct kiln__list {
  Py_ssize_t count;
  kiln__loan loans[];
};

static bool refuse(PyObject *error, const kiln__parameter *parameter, const char *given) {
  PyErr_Format(error, "%s cannot be %s", parameter->label, given);
  return false;
}

static bool refuse_type(const kiln__parameter *parameter, PyObject *value) {
  PyErr_Clear();
  PyObject *name = PyType_GetName(Py_TYPE(value));
  if (name) PyErr_Format(PyExc_TypeError, "%s cannot be of type %U", parameter->label, name);
  Py_XDECREF(name);
  return false;
}

static bool refuse_size(const kiln__parameter *parameter, PyObject *value) {
  PyErr_Clear();
  PyErr_Format(PyExc_OverflowError, "%s cannot hold %R", parameter->label, value);
  return false;
}

static bool refuse_elements(const kiln__parameter *parameter, dl_type type) {
  static const char *const NAMES[] = {"int",    "uint",    "float", "handle",
                                      "bfloat", "complex", "bool"};
  char given[64] = "memory of another type or byte order";
  if (type.code <= DL_BOOL)
    snprintf(given, sizeof given, "memory of %s%.0d", NAMES[type.code],
             type.code == DL_BOOL ? 0 : type.bits);
  return refuse(PyExc_TypeError, parameter, given);
}

static bool read_unsigned(PyObject *value, uint64_t *integer) {
  PyObject *exact = PyNumber_Index(value);
  *integer = exact ? PyLong_AsUnsignedLongLong(exact) : 0;
  Py_XDECREF(exact);
  return !PyErr_Occurred();
}

/* NumPy's is no integer. */
static bool to_boolean(const kiln__parameter *parameter, PyObject *value, kiln__word *word) {
  kiln__loan loan;
  PyErr_Clear();
  if (!kiln__borrow(value, &loan)) return refuse_type(parameter, value);
  bool is_one = kiln__is_scalar(&loan) && loan.tensor.type.code == DL_BOOL;
  if (is_one) word->integer = *(const bool *)loan.tensor.data;
  kiln__give_back(&loan);
  return is_one || refuse_type(parameter, value);
}

static bool to_integer(const kiln__parameter *parameter, PyObject *value, kiln__word *word) {
  int overflow, bits = parameter->code == DL_BOOL ? 1 : parameter->bits;
  long long integer = PyLong_AsLongLongAndOverflow(value, &overflow);
  if (integer == -1 && PyErr_Occurred())
    return PyErr_ExceptionMatches(PyExc_TypeError) &&
           (bits == 1 ? to_boolean(parameter, value, word) : refuse_type(parameter, value));
  bool fits;
  word->integer = (uint64_t)integer;
  if (parameter->code == DL_INT)
    fits = !overflow && (integer < 0 ? ~integer : integer) >> (bits - 1) == 0;
  else if (overflow)
    fits = bits == 64 && read_unsigned(value, &word->integer);
  else
    fits = integer >= 0 && integer >> (bits - 1) <= 1;
  return fits || refuse_size(parameter, value);
}

static bool to_float(const kiln__parameter *parameter, PyObject *value, kiln__word *word) {
  double number = word->wide = PyFloat_AsDouble(value);
  if (parameter->bits == 32) word->narrow = (float)number;
  if (parameter->bits == 32 && isinf(word->narrow) && !isinf(number))
    return refuse_size(parameter, value);
  if (number != -1 || !PyErr_Occurred()) return true;
  return PyErr_ExceptionMatches(PyExc_TypeError) && refuse_type(parameter, value);
}

/* Bytes are bytes, whatever their sign. */
static bool has_elements(const kiln__parameter *parameter, dl_type type) {
  bool are_bytes = type.bits == 8 && type.code <= DL_UINT && parameter->code <= DL_UINT;
  bool is_alike = type.lanes == 1 && (type.code == parameter->code || are_bytes);
  return !parameter->bits || (type.bits == parameter->bits && is_alike);
}

static bool check_memory(const kiln__parameter *parameter, const kiln__loan *loan, const void *at) {
  if (!kiln__is_on_host(loan))
    return refuse(PyExc_ValueError, parameter, "a device's memory: the function runs on the host");
  if (kiln__is_scalar(loan) && !parameter->bits)
    return refuse(PyExc_TypeError, parameter, "a scalar: give an array, or an address as an int");
  if (!has_elements(parameter, loan->tensor.type))
    return refuse_elements(parameter, loan->tensor.type);
  if (loan->is_read_only && !parameter->is_const)
    return refuse(PyExc_ValueError, parameter, "read-only memory");
  if (!kiln__is_contiguous(loan))
    return refuse(PyExc_ValueError, parameter, "memory that is not contiguous, row by row");
  if (parameter->bits && ((uintptr_t)at & (uintptr_t)(parameter->bits / 8 - 1)))
    return refuse(PyExc_ValueError, parameter, "memory that is not aligned to its elements");
  return true;
}

/* Fills `loan` in any case, so that it can be given back. */
static bool to_pointer(const kiln__parameter *parameter, PyObject *value, kiln__word *word,
                       kiln__loan *loan) {
  loan->buffer.obj = loan->capsule = NULL;
  loan->exchanged = NULL;
  word->integer = 0;
  if (value == Py_None) return true;
  if (PyLong_CheckExact(value))
    return read_unsigned(value, &word->integer) || refuse_size(parameter, value);
  if (!kiln__borrow(value, loan)) {
    *loan = (kiln__loan){0};
    return !PyErr_Occurred() && refuse_type(parameter, value);
  }
  word->integer = (uintptr_t)loan->tensor.data + loan->tensor.byte_offset;
  if (!kiln__holds_address(loan)) return check_memory(parameter, loan, word->pointer);
  word->pointer = *(void *const *)word->pointer;
  return true;
}

static bool fill_list(const kiln__parameter *parameter, PyObject *tuple, kiln__word *word,
                      kiln__debts *debts) {
  Py_ssize_t count = PyTuple_Size(tuple);
  size_t size = (size_t)count * (sizeof(kiln__loan) + sizeof(kiln__word));
  struct kiln__list *list = PyMem_Malloc(sizeof *list + size);
  if (!list) return PyErr_NoMemory();
  kiln__word *addresses = (kiln__word *)(list->loans + count);
  bool ok = true;
  debts->lists[debts->list_count++] = list;
  word->pointer = addresses;
  list->count = 0;
  for (Py_ssize_t i = 0; ok && i < count; list->count = ++i)
    ok = to_pointer(parameter, PyTuple_GetItem(tuple, i), &addresses[i], &list->loans[i]);
  return ok;
}

/* What is no list must be the addresses themselves. */
static bool to_pointers(const kiln__parameter *parameter, PyObject *value, kiln__word *word,
                        kiln__debts *debts) {
  if (!PyList_Check(value) && !PyTuple_Check(value)) {
    kiln__parameter addresses = {parameter->label, 1, DL_UINT, 64, false, 0};
    return to_pointer(&addresses, value, word, &debts->loans[debts->loan_count++]);
  }
  PyObject *tuple = PySequence_Tuple(value);
  bool ok = tuple && fill_list(parameter, tuple, word, debts);
  Py_XDECREF(tuple);
  return ok;
}

bool kiln__convert(const kiln__parameter *parameter, PyObject *value, kiln__word *word,
                   kiln__debts *debts) {
  if (parameter->depth == 0)
    return (parameter->code == DL_FLOAT ? to_float : to_integer)(parameter, value, word);
  if (parameter->depth > 1) return to_pointers(parameter, value, word, debts);
  return to_pointer(parameter, value, word, &debts->loans[debts->loan_count++]);
}

void kiln__settle(kiln__debts *debts) {
  while (debts->loan_count) kiln__give_back(&debts->loans[--debts->loan_count]);
  while (debts->list_count) {
    struct kiln__list *list = debts->lists[--debts->list_count];
    while (list->count) kiln__give_back(&list->loans[--list->count]);
    PyMem_Free(list);
  }
}
