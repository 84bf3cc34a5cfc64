/* Calls compiled code from Python, as calls.h describes. */
#include "calls.h"

bool kiln__run(const kiln__target *target, kiln__word *frame, const char *name, PyObject *error) {
  char what[KILN__WHAT_MAX];
  PyThreadState *thread = PyEval_SaveThread();
  bool has_returned = kiln__call(target, frame, what);
  PyEval_RestoreThread(thread);
  if (has_returned) return true;
  PyObject *message = PyUnicode_FromFormat("%s threw a C++ exception: %s", name, what);
  PyObject *raised = message ? PyObject_CallFunction(error, "sN", "exception", message) : NULL;
  if (raised) PyErr_SetObject(error, raised);
  Py_XDECREF(raised);
  return false;
}
