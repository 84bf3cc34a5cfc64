/* Gets the memory of a Python object through whichever protocol the object has. */
#include "views.h"

#include <string.h>

/* These are the names of capsules. */
static const char EXCHANGE[] = "dlpack_exchange_api", VERSIONED[] = "dltensor_versioned";

/* Returns a buffer's format, without a prefix that means the machine's own byte order. */
static const char *format_of(const Py_buffer *buffer) {
  const char *format = buffer->format ? buffer->format : "B";
  return format + (*format == '@' || *format == '=' || *format == '<');
}

/* Returns DLPack's code for a format in the notation of Python's struct module. */
static uint8_t code_of(const char *format) {
  if (format[0] == 'Z') return DL_COMPLEX;
  if (strlen(format) != 1) return DL_OTHER;
  if (strchr("efdg", format[0])) return DL_FLOAT;
  if (strchr("bhilqn", format[0])) return DL_INT;
  if (strchr("BHILQNc", format[0])) return DL_UINT;
  return format[0] == '?' ? DL_BOOL : DL_OTHER;
}

static dl_type type_of(const Py_buffer *buffer) {
  return (dl_type){code_of(format_of(buffer)), (uint8_t)(8 * buffer->itemsize), 1};
}

static bool view_buffer(PyObject *object, kiln__buffer_view *view) {
  const Py_buffer *buffer = &view->buffer;
  if (PyObject_GetBuffer(object, &view->buffer, PyBUF_RECORDS_RO) < 0) return false;
  view->tensor = (dl_tensor){
      .data = buffer->buf, .device_type = DL_CPU, .rank = buffer->ndim, .type = type_of(buffer)};
  view->is_read_only = buffer->readonly;
  return true;
}

static bool read_versioned(const dl_versioned *given, kiln__buffer_view *view) {
  if (given->major != DL_MAJOR) {
    PyErr_Format(PyExc_BufferError, "a tensor is of DLPack %u, and kiln reads 1", given->major);
    return false;
  }
  view->tensor = given->tensor;
  view->is_read_only = given->flags & DL_READ_ONLY;
  return true;
}

/* Returns a type's exchange API, or NULL. PyTorch has one, which is tens of times quicker than its
 * __dlpack__. The answer for the last type is cached. */
static const dl_exchange *exchange_of(PyTypeObject *type) {
  static PyObject *last_type;
  static const dl_exchange *last;
  if ((PyObject *)type == last_type) return last;
  PyObject *capsule = PyObject_GetAttrString((PyObject *)type, "__dlpack_c_exchange_api__");
  const dl_exchange *exchange = capsule ? PyCapsule_GetPointer(capsule, EXCHANGE) : NULL;
  if (exchange && exchange->major != DL_MAJOR) exchange = NULL;
  PyObject *previous_type = last_type;
  PyErr_Clear();
  Py_XDECREF(capsule);
  last_type = Py_NewRef((PyObject *)type);
  last = exchange;
  Py_XDECREF(previous_type); /* This may run any code, so the cache must be consistent first. */
  return exchange;
}

/* Calls a function with a dictionary of keywords, which it releases. That is NULL after a failure.
 */
static PyObject *call_with(PyObject *function, PyObject *keywords) {
  PyObject *none = keywords ? PyTuple_New(0) : NULL;
  PyObject *result = none ? PyObject_Call(function, none, keywords) : NULL;
  Py_XDECREF(none);
  Py_XDECREF(keywords);
  return result;
}

/* Calls __dlpack__. A producer from before DLPack 1 knows no keyword but `stream`, so it is called
 * again without the others. */
static PyObject *export_with(PyObject *method, bool is_unordered) {
  enum { NO_STREAM = -1 };
  const char *format = is_unordered ? "{s(ii)sOsi}" : "{s(ii)sO}";
  PyObject *capsule = call_with(method, Py_BuildValue(format, "max_version", DL_MAJOR, 0, "copy",
                                                      Py_False, "stream", NO_STREAM));
  if (capsule || !PyErr_ExceptionMatches(PyExc_TypeError)) return capsule;
  PyErr_Clear();
  return call_with(method, Py_BuildValue(is_unordered ? "{si}" : "{}", "stream", NO_STREAM));
}

/* Whether an object is an instance of a class of a module that has been imported. */
static bool is_of_class(PyObject *object, const char *module_name, const char *name) {
  PyObject *module = PyDict_GetItemString(PyImport_GetModuleDict(), module_name);
  PyObject *type = module ? PyObject_GetAttrString(module, name) : NULL;
  if (!type) PyErr_Clear(); /* Another thread may still be importing the module. */
  bool is_instance = type && PyType_Check(type) && PyObject_TypeCheck(object, (PyTypeObject *)type);
  Py_XDECREF(type);
  return is_instance;
}

/* A consumer that takes over a tensor renames its capsule. This one does not, so the capsule still
 * frees the tensor.
 *
 * By default a producer makes the default stream wait for its own, which would spoil a capture. For
 * a launch, CuPy is told to order nothing, because _streams.py knows how to ask for its stream. */
static bool view_capsule(PyObject *object, kiln__buffer_view *view, bool is_for_launch) {
  PyObject *method = PyObject_GetAttrString(object, "__dlpack__");
  if (!method && PyErr_ExceptionMatches(PyExc_AttributeError)) PyErr_Clear();
  if (method)
    view->capsule = export_with(method, is_for_launch && is_of_class(object, "cupy", "ndarray"));
  Py_XDECREF(method);
  if (!view->capsule) return false;
  if (PyCapsule_IsValid(view->capsule, VERSIONED))
    return read_versioned(PyCapsule_GetPointer(view->capsule, VERSIONED), view);
  const dl_managed *given = PyCapsule_GetPointer(view->capsule, "dltensor");
  if (given) view->tensor = given->tensor;
  return given;
}

/* Whether the object has such a method, and the method returns True. */
static bool is_flagged(PyObject *object, const char *method) {
  PyObject *answer = PyObject_CallMethod(object, method, NULL);
  bool is_set = answer == Py_True;
  if (!answer) PyErr_Clear();
  Py_XDECREF(answer);
  return is_set;
}

/* PyTorch's exchange API also exports tensors whose values are not in their memory, and this
 * rejects them. A negated view is the imaginary part of a conjugate, which has gaps, so the common
 * contiguous tensor is spared the slow call of is_neg. */
static bool has_values(PyObject *object, const kiln__buffer_view *view) {
  const dl_tensor *tensor = &view->tensor;
  int64_t count = 1;
  for (int32_t i = 0; i < tensor->rank; i++) count *= tensor->shape[i];
  const char *mistake = NULL;
  if (count && !tensor->data)
    mistake = "has no memory";
  else if (tensor->type.code == DL_COMPLEX && is_flagged(object, "is_conj"))
    mistake = "is a conjugate view: give its resolve_conj()";
  else if ((count == 1 || !kiln__is_contiguous(view)) && is_flagged(object, "is_neg"))
    mistake = "is a negated view: give its resolve_neg()";
  if (mistake) PyErr_Format(PyExc_ValueError, "a tensor %s", mistake);
  return !mistake;
}

static bool view_tensor(PyObject *object, kiln__buffer_view *view, bool is_for_launch) {
  const dl_exchange *exchange = exchange_of(Py_TYPE(object));
  if (!exchange) return view_capsule(object, view, is_for_launch);
  view->exchange = exchange;
  if (exchange->from_object(object, &view->exchanged) != 0) return false;
  return read_versioned(view->exchanged, view) && has_values(object, view);
}

/* Raises an error for one of NumPy's masked arrays, whose buffer has its data without its mask.
 * Only a class that is written in Python can be one, so an ordinary array costs one test. */
static bool check_unmasked(PyObject *object) {
  if (PyType_GetFlags(Py_TYPE(object)) & Py_TPFLAGS_IMMUTABLETYPE) return true;
  bool is_masked = is_of_class(object, "numpy.ma", "MaskedArray");
  if (is_masked)
    PyErr_SetString(PyExc_TypeError,
                    "a masked array would lose its mask: give its filled() or its data");
  return !is_masked;
}

static bool get_view(PyObject *object, kiln__buffer_view *view, bool is_for_launch) {
  *view = (kiln__buffer_view){0};
  if (PyObject_CheckBuffer(object)) {
    if (!check_unmasked(object)) return false;
    if (view_buffer(object, view)) return true;
    /* An array on a GPU may have a buffer that fails, and a DLPack tensor that does not. */
    PyObject *kind, *failure, *traceback;
    PyErr_Fetch(&kind, &failure, &traceback);
    bool has_dlpack = PyObject_HasAttrString(object, "__dlpack__");
    PyErr_Restore(kind, failure, traceback);
    if (!has_dlpack) return false;
    PyErr_Clear();
  }
  if (view_tensor(object, view, is_for_launch)) return true;
  kiln__release_view(view);
  return false;
}

bool kiln__get_view(PyObject *object, kiln__buffer_view *view) {
  return get_view(object, view, false);
}

bool kiln__get_launch_view(PyObject *object, kiln__buffer_view *view) {
  return get_view(object, view, true);
}

void kiln__release_view(kiln__buffer_view *view) {
  if (view->buffer.obj) PyBuffer_Release(&view->buffer);
  if (view->exchanged && view->exchanged->deleter) view->exchanged->deleter(view->exchanged);
  Py_XDECREF(view->capsule);
}

bool kiln__is_on_host(const kiln__buffer_view *view) {
  int32_t where = view->tensor.device_type;
  return where == DL_CPU || where == DL_CUDA_HOST || where == DL_ROCM_HOST ||
         where == DL_CUDA_MANAGED;
}

bool kiln__is_on_gpu(const kiln__buffer_view *view) {
  return view->tensor.device_type == DL_CUDA || view->tensor.device_type == DL_ROCM;
}

bool kiln__takes_stream(const kiln__buffer_view *view) {
  return view->capsule && (kiln__is_on_gpu(view) || view->tensor.device_type == DL_CUDA_MANAGED);
}

bool kiln__has_work_stream(const kiln__buffer_view *view) {
  return view->exchange && view->exchange->work_stream && kiln__is_on_gpu(view);
}

bool kiln__get_work_stream(const kiln__buffer_view *view, void **stream) {
  return view->exchange->work_stream(view->tensor.device_type, view->tensor.device_id, stream) == 0;
}

bool kiln__has_whole_strides(const kiln__buffer_view *view) {
  const Py_buffer *buffer = &view->buffer;
  for (int i = 0; buffer->obj && buffer->strides && i < buffer->ndim; i++)
    if (buffer->strides[i] % buffer->itemsize != 0) return false;
  return true;
}

bool kiln__is_contiguous(const kiln__buffer_view *view) {
  const dl_tensor *tensor = &view->tensor;
  if (view->buffer.obj) return PyBuffer_IsContiguous(&view->buffer, 'C');
  if (!tensor->strides) return true;
  bool is_contiguous = true;
  int64_t count = 1;
  for (int32_t i = tensor->rank - 1; i >= 0; i--) {
    is_contiguous &= tensor->shape[i] == 1 || tensor->strides[i] == count;
    count *= tensor->shape[i];
  }
  return is_contiguous || count == 0;
}

bool kiln__is_scalar(const kiln__buffer_view *view) {
  return view->buffer.obj && view->buffer.ndim == 0 && view->is_read_only;
}

bool kiln__holds_address(const kiln__buffer_view *view) {
  return view->tensor.type.code == DL_OTHER && view->buffer.obj && view->buffer.ndim == 0 &&
         strchr("P&Xz", *format_of(&view->buffer));
}

enum { RANK_MAX = 64 };

/* A view that a capsule owns, with room for the shape and strides that Lua needs. */
typedef struct {
  kiln__buffer_view view;
  int64_t shape[RANK_MAX], strides[RANK_MAX];
} owned_view;

/* Gives a buffer's DLTensor its shape and strides. A buffer's strides count bytes, and a DLTensor's
 * count elements. */
static bool lay_out(owned_view *owned) {
  const Py_buffer *buffer = &owned->view.buffer;
  bool fits = buffer->ndim <= RANK_MAX && owned->view.tensor.type.code != DL_OTHER &&
              kiln__has_whole_strides(&owned->view);
  for (int i = 0; fits && i < buffer->ndim; i++) {
    owned->shape[i] = buffer->shape[i];
    owned->strides[i] = buffer->strides ? buffer->strides[i] / buffer->itemsize : 0;
  }
  owned->view.tensor.shape = owned->shape;
  owned->view.tensor.strides = buffer->strides ? owned->strides : NULL;
  if (!fits)
    PyErr_Format(PyExc_TypeError,
                 "an array must hold numbers in this machine's byte order, a whole number of "
                 "elements apart; "
                 "this one has the format '%s'",
                 format_of(buffer));
  return fits;
}

static void free_owned_view(PyObject *capsule) {
  owned_view *owned = PyCapsule_GetPointer(capsule, NULL);
  kiln__release_view(&owned->view);
  PyMem_Free(owned);
}

/* Returns the index of the GPU that a tensor is on, or None. */
static PyObject *gpu_of(const kiln__buffer_view *view) {
  return kiln__is_on_gpu(view) ? PyLong_FromLong(view->tensor.device_id) : Py_NewRef(Py_None);
}

PyObject *kiln__view_for_lua(PyObject *module, PyObject *given) {
  PyObject *object;
  int is_for_launch;
  void *stream = NULL;
  (void)module;
  if (!PyArg_ParseTuple(given, "Op", &object, &is_for_launch)) return NULL;
  owned_view *owned = PyMem_Malloc(sizeof *owned);
  if (!owned) return PyErr_NoMemory();
  kiln__buffer_view *view = &owned->view;
  if (!get_view(object, view, is_for_launch)) {
    PyMem_Free(owned);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
  }
  bool has_stream = is_for_launch && kiln__has_work_stream(view);
  bool ok = (!view->buffer.obj || lay_out(owned)) &&
            (!has_stream || kiln__get_work_stream(view, &stream));
  PyObject *holder = ok ? PyCapsule_New(owned, NULL, free_owned_view) : NULL;
  if (holder)
    return Py_BuildValue("NNiNNN", holder, PyLong_FromVoidPtr(&view->tensor), view->is_read_only,
                         gpu_of(view), has_stream ? PyLong_FromVoidPtr(stream) : Py_NewRef(Py_None),
                         PyBool_FromLong(kiln__takes_stream(view)));
  kiln__release_view(view);
  PyMem_Free(owned);
  return NULL;
}
