/* Calls compiled code from Python, as calls.h describes. */
#include "calls.h"

void kiln__raise_thrown(PyObject *error, const char *name, const char *what) {
  PyObject *message = PyUnicode_FromFormat(KILN__THREW, name, what);
  PyObject *raised = message ? PyObject_CallFunction(error, "sN", "exception", message) : NULL;
  if (raised) PyErr_SetObject(error, raised);
  Py_XDECREF(raised);
}

bool kiln__run(const kiln__target *target, kiln__word *frame, const char *name, PyObject *error) {
  char what[KILN__WHAT_MAX];
  PyThreadState *thread = PyEval_SaveThread();
  bool has_returned = kiln__call(target, frame, what);
  PyEval_RestoreThread(thread);
  if (!has_returned) kiln__raise_thrown(error, name, what);
  return has_returned;
}
