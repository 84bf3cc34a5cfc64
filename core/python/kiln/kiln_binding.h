// Makes a library with one of Inductor's kernels a Python module. _inductor_binding.py says why.
// Each library has its own copy of these variables, and its messages are those of Inductor's.
#pragma once

#include <Python.h>
#include <cstdint>
#include <cstdlib>
#include <stdexcept>

#pragma GCC visibility push(hidden)
namespace kiln_binding {

// Converts the arguments, and calls the kernel.
using Caller = void (*)(PyObject *const *);

inline Caller caller;
inline Py_ssize_t parameter_count;
inline void *(*data_of)(PyObject *tensor); // PyTorch's own function, which may throw

[[gnu::noinline]] inline void check(const char *message) {
  if (PyErr_Occurred()) throw std::runtime_error(message);
}

inline int64_t integer_of(PyObject *object) {
  int64_t value = PyLong_AsSsize_t(object);
  if (value == -1) check("expected int arg");
  return value;
}

inline uintptr_t address_of(PyObject *object) {
  auto value = reinterpret_cast<uintptr_t>(PyLong_AsVoidPtr(object));
  if (value == UINTPTR_MAX) check("expected int arg");
  return value;
}

inline float float_of(PyObject *object) {
  double value = PyFloat_AsDouble(object);
  if (value == -1) check("expected float arg");
  return static_cast<float>(value);
}

inline PyObject *call(PyObject *, PyObject *const *arguments, Py_ssize_t count) {
  if (count != parameter_count)
    return PyErr_Format(PyExc_RuntimeError, "requires %zd args", parameter_count);
  try {
    caller(arguments);
    Py_RETURN_NONE;
  } catch (const std::exception &error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  } catch (...) {
    PyErr_SetString(PyExc_RuntimeError, "unhandled error");
  }
  return nullptr;
}

// Returns the module, whose only function is `kernel`.
[[gnu::noinline]] inline PyObject *module_of(Py_ssize_t count, Caller function) {
  static PyMethodDef methods[] = {
      {"kernel", reinterpret_cast<PyCFunction>(call), METH_FASTCALL, ""}, {}};
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "kernel", nullptr, -1, methods};
  const char *variable = "_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR";
  const char *address = std::getenv(variable);
  if (address) data_of = reinterpret_cast<decltype(data_of)>(std::strtoull(address, nullptr, 10));
  if (!data_of) return PyErr_Format(PyExc_RuntimeError, "%s must be set", variable);
  caller = function;
  parameter_count = count;
  PyObject *result = PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED
  if (result) PyUnstable_Module_SetGIL(result, Py_MOD_GIL_NOT_USED);
#endif
  return result;
}

} // namespace kiln_binding
#pragma GCC visibility pop
