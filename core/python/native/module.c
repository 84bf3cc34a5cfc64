/* kiln._calls, the package's only native code: loaded functions as Python's own built-in ones.
 * _calls.pyi describes it. */
#include "arguments.h"

typedef struct {
  PyMethodDef method;
  PyObject *given; /* holds the texts, and whatever keeps the code loaded */
  PyObject *error;
  kiln__target target;
  kiln__parameter result;
  Py_ssize_t count;
  kiln__parameter parameters[];
} function;

static PyObject *value_of(const kiln__parameter *result, kiln__word word) {
  if (result->depth) return PyLong_FromUnsignedLongLong(word.integer);
  /* Some headers from 3.12 on leave the count out of Py_RETURN_NONE, which 3.11 needs. */
  if (!result->bits) return Py_NewRef(Py_None);
  if (result->code == DL_FLOAT)
    return PyFloat_FromDouble(result->bits == 32 ? word.narrow : word.wide);
  int spare = 64 - result->bits; /* The rest of its register is undefined. */
  uint64_t raised = word.integer << spare;
  if (result->code == DL_BOOL) return PyBool_FromLong(raised != 0);
  return result->code == DL_INT ? PyLong_FromLongLong((int64_t)raised >> spare)
                                : PyLong_FromUnsignedLongLong(raised >> spare);
}

static PyObject *run(const function *self, kiln__word *frame) {
  char what[KILN__WHAT_MAX];
  PyThreadState *thread = PyEval_SaveThread();
  bool has_returned = kiln__call(&self->target, frame, what);
  PyEval_RestoreThread(thread);
  if (has_returned) return value_of(&self->result, *frame);
  PyObject *message =
      PyUnicode_FromFormat("%s threw a C++ exception: %s", self->method.ml_name, what);
  PyObject *error = message ? PyObject_CallFunction(self->error, "sN", "exception", message) : NULL;
  if (error) PyErr_SetObject(self->error, error);
  Py_XDECREF(error);
  return NULL;
}

static PyObject *call(PyObject *capsule, PyObject *const *values, Py_ssize_t count) {
  const function *self = PyCapsule_GetPointer(capsule, NULL);
  if (count != self->count)
    return PyErr_Format(PyExc_TypeError, "%s takes %zd arguments, not %zd", self->method.ml_name,
                        self->count, count);
  kiln__word frame[KILN__WORDS];
  kiln__debts debts;
  bool ok = true;
  debts.loan_count = debts.list_count = 0;
  for (Py_ssize_t i = 0; ok && i < count; i++)
    ok = kiln__convert(&self->parameters[i], values[i], &frame[self->parameters[i].word], &debts);
  PyObject *result = ok ? run(self, frame) : NULL;
  kiln__settle(&debts);
  return result;
}

static bool read_parameter(PyObject *tuple, kiln__parameter *parameter) {
  return PyArg_ParseTuple(tuple, "siiip", &parameter->label, &parameter->depth, &parameter->code,
                          &parameter->bits, &parameter->is_const);
}

static bool is_float(const kiln__parameter *parameter) {
  return !parameter->depth && parameter->code == DL_FLOAT;
}

static bool read_signature(function *self, PyObject *result, PyObject *parameters) {
  int integer = 0, real = KILN__FLOATS, stack = KILN__STACK;
  for (Py_ssize_t i = 0; i < self->count; i++) {
    kiln__parameter *each = &self->parameters[i];
    if (!read_parameter(PyTuple_GetItem(parameters, i), each)) return false;
    if (is_float(each))
      each->word = real < KILN__STACK ? real++ : stack++;
    else
      each->word = integer < KILN__FLOATS ? integer++ : stack++;
  }
  if (!read_parameter(result, &self->result)) return false;
  self->target.uses_stack = stack > KILN__STACK;
  self->target.returns_float = is_float(&self->result);
  return true;
}

static void free_function(PyObject *capsule) {
  function *self = PyCapsule_GetPointer(capsule, NULL);
  Py_DECREF(self->given);
  PyMem_Free(self);
}

static PyObject *new_function(PyObject *module, PyObject *given) {
  PyObject *result, *parameters, *error, *owner;
  PyMethodDef method = {.ml_meth = (PyCFunction)(void (*)(void))call, .ml_flags = METH_FASTCALL};
  kiln__word address;
  (void)module;
  if (!PyArg_ParseTuple(given, "ssKO!O!OO", &method.ml_name, &method.ml_doc, &address.integer,
                        &PyTuple_Type, &result, &PyTuple_Type, &parameters, &error, &owner))
    return NULL;
  Py_ssize_t count = PyTuple_Size(parameters);
  if (count > KILN__PARAMETERS_MAX) return PyErr_Format(PyExc_ValueError, "too many parameters");
  function *self = PyMem_Malloc(sizeof *self + (size_t)count * sizeof(kiln__parameter));
  if (!self) return PyErr_NoMemory();
  *self =
      (function){method, given, error, .target.address = (void *)address.pointer, .count = count};
  bool ok = read_signature(self, result, parameters);
  PyObject *capsule = ok ? PyCapsule_New(self, NULL, free_function) : NULL;
  if (!capsule) {
    PyMem_Free(self);
    return NULL;
  }
  Py_INCREF(given);
  PyObject *made = PyCFunction_New(&self->method, capsule);
  Py_DECREF(capsule);
  return made;
}

PyMODINIT_FUNC PyInit__calls(void);

PyMODINIT_FUNC PyInit__calls(void) {
  static PyMethodDef methods[] = {
      {"function", new_function, METH_VARARGS, NULL},
      {"borrow", kiln__borrow_for_lua, METH_O, NULL},
      {NULL, NULL, 0, NULL},
  };
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "kiln._calls",
                               .m_methods = methods};
  PyObject *made = PyModule_Create(&module);
  if (made && PyModule_AddIntConstant(made, "PARAMETERS_MAX", KILN__PARAMETERS_MAX) < 0)
    Py_CLEAR(made);
  return made;
}
