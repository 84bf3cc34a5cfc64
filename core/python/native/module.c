/* kiln._calls is the package's only native code. It turns a loaded C function into one of Python's
 * built-in functions, so that a call involves neither ctypes nor Lua. It also has the launchers
 * of kernels, and the package's calls of kiln.h. _calls.pyi describes its interface. */
#include "arguments.h"
#include "calls.h"
#include "jobs.h"
#include "launchers.h"
#include "messages.h"
#include "routes.h"
#include "traits.h"

typedef struct {
  PyMethodDef method;
  PyObject *given; /* new_function's arguments, which own the texts and keep the code loaded. */
  PyObject *error; /* The class to raise for a C++ exception. */
  kiln__target target;
  kiln__parameter result;
  Py_ssize_t count;
  kiln__parameter parameters[];
} function;

/* Converts a function's result. */
static PyObject *value_of(const kiln__parameter *result, kiln__word word) {
  if (result->depth) return PyLong_FromUnsignedLongLong(word.integer);
  /* From 3.12 on, some headers' Py_RETURN_NONE omits the new reference that 3.11 needs. */
  if (!result->bits) return Py_NewRef(Py_None);
  if (result->code == DL_FLOAT)
    return PyFloat_FromDouble(result->bits == 32 ? word.narrow : word.wide);
  /* The register's bits above the result are undefined, so they are shifted out. */
  int spare = 64 - result->bits;
  uint64_t raised = word.integer << spare;
  if (result->code == DL_BOOL) return PyBool_FromLong(raised != 0);
  return result->code == DL_INT ? PyLong_FromLongLong((int64_t)raised >> spare)
                                : PyLong_FromUnsignedLongLong(raised >> spare);
}

static PyObject *call(PyObject *capsule, PyObject *const *values, Py_ssize_t count) {
  const function *self = PyCapsule_GetPointer(capsule, NULL);
  if (count != self->count)
    return PyErr_Format(PyExc_TypeError, "%s takes %zd arguments, not %zd", self->method.ml_name,
                        self->count, count);
  kiln__word frame[KILN__WORDS];
  kiln__held_views held;
  bool ok = true;
  held.view_count = 0; /* The arrays are left uninitialised, because they are large. */
  held.list_count = 0;
  for (Py_ssize_t i = 0; ok && i < count; i++)
    ok = kiln__convert(&self->parameters[i], values[i], &frame[self->parameters[i].word], &held);
  ok = ok && kiln__run(&self->target, frame, self->method.ml_name, self->error);
  kiln__release_views(&held);
  return ok ? value_of(&self->result, *frame) : NULL;
}

static bool read_parameter(PyObject *tuple, kiln__parameter *parameter) {
  return PyArg_ParseTuple(tuple, "siiip", &parameter->label, &parameter->depth, &parameter->code,
                          &parameter->bits, &parameter->is_const);
}

static bool is_float(const kiln__parameter *parameter) {
  return !parameter->depth && parameter->code == DL_FLOAT;
}

/* Reads the parameters, and gives each the next free register of its kind, or else the next word of
 * the stack. */
static bool read_signature(function *self, PyObject *result, PyObject *parameters) {
  int integer = 0;
  int real = KILN__FLOATS;
  int stack = KILN__STACK;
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

/* Implements _calls.function. */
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

/* Implements _calls.owner. The owner is the last of new_function's arguments. */
static PyObject *owner_of(PyObject *module, PyObject *callable) {
  (void)module;
  PyCFunction code = PyCFunction_Check(callable) ? PyCFunction_GetFunction(callable) : NULL;
  if (code != (PyCFunction)(void (*)(void))call) return Py_NewRef(Py_None);
  const function *self = PyCapsule_GetPointer(PyCFunction_GetSelf(callable), NULL);
  return Py_XNewRef(PyTuple_GetItem(self->given, PyTuple_Size(self->given) - 1));
}

static bool add_constants(PyObject *module) {
  static const struct {
    const char *name;
    long value;
  } CONSTANTS[] = {
      {"POINTER", KILN_POINTER},
      {"TENSOR", KILN_TENSOR},
      {"FLOAT", KILN_FLOAT},
      {"UNSIGNED", KILN_UNSIGNED},
      {"PARAMETERS_MAX", KILN__PARAMETERS_MAX},
  };
  for (size_t i = 0; i < sizeof CONSTANTS / sizeof *CONSTANTS; i++)
    if (PyModule_AddIntConstant(module, CONSTANTS[i].name, CONSTANTS[i].value) < 0) return false;
  return PyModule_AddIntConstant(module, "CATCHER", (long)(uintptr_t)&kiln__catch) == 0;
}

PyMODINIT_FUNC PyInit__calls(void);

PyMODINIT_FUNC PyInit__calls(void) {
  static PyMethodDef methods[] = {
      {"function", new_function, METH_VARARGS, NULL},
      {"route", kiln__new_route, METH_VARARGS, NULL},
      {"link", kiln__link_library, METH_VARARGS, NULL},
      {"owner", owner_of, METH_O, NULL},
      {"view", kiln__view_for_lua, METH_VARARGS, NULL},
      {NULL, NULL, 0, NULL},
  };
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "kiln._calls",
                               .m_methods = methods};
  PyObject *made = PyModule_Create(&module);
  bool ok = made && add_constants(made) && kiln__add_resource_type(made) &&
            kiln__add_launcher_types(made) && kiln__add_message_types(made) &&
            kiln__add_job_types(made);
  if (!ok) Py_CLEAR(made);
  return made;
}
