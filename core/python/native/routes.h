/* Wraps the routes of core/launch/routes.h for Python. */
#pragma once

#include "launch/routes.h"

#include <Python.h>

typedef struct {
  PyObject *error; /* The class to raise for a C++ exception. */
  PyObject *known; /* A dictionary of the arguments that the route's launches leave out. */
  kiln__route route;
} kiln__python_route;

/* Implements _calls.route, which returns a capsule of a kiln__python_route. */
PyObject *kiln__new_route(PyObject *module, PyObject *given);

/* Makes a launch, and lets other threads run meanwhile. If the kernel throws, this returns false
 * with an exception set. If the launch is for Lua to try, it returns false with no exception. */
bool kiln__follow_for_python(const kiln__python_route *self, const kiln__launch *launch);
