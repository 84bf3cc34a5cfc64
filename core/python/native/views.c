#include "views.h"

#include <string.h>

static const char EXCHANGE[] = "dlpack_exchange_api", VERSIONED[] = "dltensor_versioned";

static const char *format_of(const Py_buffer *buffer) {
  const char *format = buffer->format ? buffer->format : "B";
  return format + (*format == '@' || *format == '=' || *format == '<');
}

static dl_type type_of(const Py_buffer *buffer) {
  const char *format = format_of(buffer);
  int letter = format[0] && !format[1] ? format[0] : 'x';
  uint8_t code = strchr("efdg", letter)      ? DL_FLOAT
                 : strchr("bhilqn", letter)  ? DL_INT
                 : strchr("BHILQNc", letter) ? DL_UINT
                 : letter == '?'             ? DL_BOOL
                 : *format == 'Z'            ? DL_COMPLEX
                                             : DL_OTHER;
  return (dl_type){code, (uint8_t)(8 * buffer->itemsize), 1};
}

static bool borrow_buffer(PyObject *lender, kiln__loan *loan) {
  const Py_buffer *buffer = &loan->buffer;
  if (PyObject_GetBuffer(lender, &loan->buffer, PyBUF_RECORDS_RO) < 0) return false;
  loan->tensor = (dl_tensor){buffer->buf, DL_CPU, 0, buffer->ndim, type_of(buffer), NULL, NULL, 0};
  loan->is_read_only = buffer->readonly;
  return true;
}

static bool read_versioned(const dl_versioned *given, kiln__loan *loan) {
  if (given->major != DL_MAJOR) {
    PyErr_Format(PyExc_BufferError, "a tensor is of DLPack %u, and kiln reads 1", given->major);
    return false;
  }
  loan->tensor = given->tensor;
  loan->is_read_only = given->flags & DL_READ_ONLY;
  return true;
}

/* PyTorch has one, which is tens of times quicker than its __dlpack__. */
static const dl_exchange *exchange_of(PyTypeObject *type) {
  static PyObject *last_type;
  static const dl_exchange *last;
  if ((PyObject *)type == last_type) return last;
  PyObject *capsule = PyObject_GetAttrString((PyObject *)type, "__dlpack_c_exchange_api__");
  const dl_exchange *exchange = capsule ? PyCapsule_GetPointer(capsule, EXCHANGE) : NULL;
  PyObject *forgotten = last_type;
  PyErr_Clear();
  Py_XDECREF(capsule);
  last_type = Py_NewRef((PyObject *)type);
  last = exchange = exchange && exchange->major == DL_MAJOR ? exchange : NULL;
  Py_XDECREF(forgotten);
  return exchange;
}

/* A producer from before DLPack 1 knows neither keyword. */
static PyObject *export_with(PyObject *method) {
  PyObject *none = PyTuple_New(0);
  PyObject *keywords = Py_BuildValue("{s(ii)sO}", "max_version", DL_MAJOR, 0, "copy", Py_False);
  PyObject *capsule = none && keywords ? PyObject_Call(method, none, keywords) : NULL;
  Py_XDECREF(none);
  Py_XDECREF(keywords);
  if (capsule || !PyErr_ExceptionMatches(PyExc_TypeError)) return capsule;
  PyErr_Clear();
  return PyObject_CallNoArgs(method);
}

/* The capsule keeps its name, and so still frees the tensor. */
static bool borrow_capsule(PyObject *lender, kiln__loan *loan) {
  PyObject *method = PyObject_GetAttrString(lender, "__dlpack__");
  if (!method && PyErr_ExceptionMatches(PyExc_AttributeError)) PyErr_Clear();
  loan->capsule = method ? export_with(method) : NULL;
  Py_XDECREF(method);
  if (!loan->capsule) return false;
  if (PyCapsule_IsValid(loan->capsule, VERSIONED))
    return read_versioned(PyCapsule_GetPointer(loan->capsule, VERSIONED), loan);
  const dl_managed *given = PyCapsule_GetPointer(loan->capsule, "dltensor");
  if (given) loan->tensor = given->tensor;
  return given;
}

static bool is_flagged(PyObject *lender, const char *method) {
  PyObject *answer = PyObject_CallMethod(lender, method, NULL);
  bool is_set = answer == Py_True;
  if (!answer) PyErr_Clear();
  Py_XDECREF(answer);
  return is_set;
}

/* PyTorch also exports tensors whose values are not in their memory. A negated view is the
 * imaginary part of a conjugate, so the common, dense tensor need not be asked. */
static bool has_values(PyObject *lender, const kiln__loan *loan) {
  const dl_tensor *tensor = &loan->tensor;
  int64_t count = 1;
  for (int32_t i = 0; i < tensor->rank; i++) count *= tensor->shape[i];
  const char *mistake = NULL;
  if (count && !tensor->data)
    mistake = "has no memory";
  else if (tensor->type.code == DL_COMPLEX && is_flagged(lender, "is_conj"))
    mistake = "is a conjugate view: give its resolve_conj()";
  else if ((count == 1 || !kiln__is_contiguous(loan)) && is_flagged(lender, "is_neg"))
    mistake = "is a negated view: give its resolve_neg()";
  if (mistake) PyErr_Format(PyExc_ValueError, "a tensor %s", mistake);
  return !mistake;
}

static bool borrow_tensor(PyObject *lender, kiln__loan *loan) {
  const dl_exchange *exchange = exchange_of(Py_TYPE(lender));
  if (!exchange) return borrow_capsule(lender, loan);
  return exchange->from_object(lender, &loan->exchanged) == 0 &&
         read_versioned(loan->exchanged, loan) && has_values(lender, loan);
}

bool kiln__borrow(PyObject *lender, kiln__loan *loan) {
  *loan = (kiln__loan){0};
  if (PyObject_CheckBuffer(lender)) {
    if (borrow_buffer(lender, loan)) return true;
    PyObject *kind, *failure, *traceback; /* An array on a GPU may have a buffer that fails. */
    PyErr_Fetch(&kind, &failure, &traceback);
    bool has_dlpack = PyObject_HasAttrString(lender, "__dlpack__");
    PyErr_Restore(kind, failure, traceback);
    if (!has_dlpack) return false;
    PyErr_Clear();
  }
  if (borrow_tensor(lender, loan)) return true;
  kiln__give_back(loan);
  return false;
}

void kiln__give_back(kiln__loan *loan) {
  if (loan->buffer.obj) PyBuffer_Release(&loan->buffer);
  if (loan->exchanged && loan->exchanged->deleter) loan->exchanged->deleter(loan->exchanged);
  Py_XDECREF(loan->capsule);
}

bool kiln__is_on_host(const kiln__loan *loan) {
  int32_t where = loan->tensor.device_type;
  return where == DL_CPU || where == DL_CUDA_HOST || where == DL_ROCM_HOST ||
         where == DL_CUDA_MANAGED;
}

bool kiln__is_contiguous(const kiln__loan *loan) {
  const dl_tensor *tensor = &loan->tensor;
  if (loan->buffer.obj) return PyBuffer_IsContiguous(&loan->buffer, 'C');
  bool is_dense = true;
  int64_t count = 1;
  for (int32_t i = tensor->strides ? tensor->rank : 0; i--; count *= tensor->shape[i])
    is_dense &= tensor->shape[i] == 1 || tensor->strides[i] == count;
  return is_dense || count == 0;
}

bool kiln__is_scalar(const kiln__loan *loan) {
  return loan->buffer.obj && loan->buffer.ndim == 0 && loan->is_read_only;
}

bool kiln__holds_address(const kiln__loan *loan) {
  return loan->tensor.type.code == DL_OTHER && loan->buffer.obj && loan->buffer.ndim == 0 &&
         strchr("P&Xz", *format_of(&loan->buffer));
}

enum { RANK_MAX = 64 };

typedef struct {
  kiln__loan loan;
  int64_t shape[RANK_MAX], strides[RANK_MAX];
} lasting_loan;

/* Completes the DLTensor of a buffer, whose strides are in bytes. */
static bool lay_out(lasting_loan *lasting) {
  const Py_buffer *buffer = &lasting->loan.buffer;
  bool fits = buffer->ndim <= RANK_MAX && lasting->loan.tensor.type.code != DL_OTHER;
  for (int i = 0; fits && i < buffer->ndim; i++) {
    lasting->shape[i] = buffer->shape[i];
    lasting->strides[i] = buffer->strides ? buffer->strides[i] / buffer->itemsize : 0;
    fits = !buffer->strides || buffer->strides[i] % buffer->itemsize == 0;
  }
  lasting->loan.tensor.shape = lasting->shape;
  lasting->loan.tensor.strides = buffer->strides ? lasting->strides : NULL;
  if (!fits)
    PyErr_Format(PyExc_TypeError, "a tensor is of native numbers, whole elements apart; not '%s'",
                 format_of(buffer));
  return fits;
}

static void end_loan(PyObject *capsule) {
  lasting_loan *lasting = PyCapsule_GetPointer(capsule, NULL);
  kiln__give_back(&lasting->loan);
  PyMem_Free(lasting);
}

PyObject *kiln__borrow_for_lua(PyObject *module, PyObject *lender) {
  lasting_loan *lasting = PyMem_Malloc(sizeof *lasting);
  (void)module;
  if (!lasting) return PyErr_NoMemory();
  kiln__loan *loan = &lasting->loan;
  if (!kiln__borrow(lender, loan)) {
    PyMem_Free(lasting);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
  }
  bool ok = !loan->buffer.obj || lay_out(lasting);
  PyObject *holder = ok ? PyCapsule_New(lasting, NULL, end_loan) : NULL;
  if (holder)
    return Py_BuildValue("NNiii", holder, PyLong_FromVoidPtr(&loan->tensor), loan->is_read_only,
                         loan->tensor.device_type, loan->tensor.device_id);
  kiln__give_back(loan);
  PyMem_Free(lasting);
  return NULL;
}
