/* Makes and follows Python's routes, as routes.h describes. */
#include "routes.h"

#include "calls.h"

static void free_route(PyObject *capsule) {
  kiln__python_route *self = PyCapsule_GetPointer(capsule, NULL);
  Py_DECREF(self->error);
  Py_DECREF(self->known);
  PyMem_Free(self);
}

/* Gives each field the position that its argument has in Python's call. */
static bool move_fields(kiln__route *route, PyObject *positions) {
  for (kiln__field *each = route->fields; each < route->fields + route->count; each++) {
    if (each->position < 0) continue;
    PyObject *position = PyList_GetItem(positions, each->position);
    if (!position || !PyArg_Parse(position, "h", &each->position)) return false;
  }
  return true;
}

PyObject *kiln__new_route(PyObject *module, PyObject *given) {
  PyObject *encoded, *error, *known, *positions;
  (void)module;
  if (!PyArg_ParseTuple(given, "SOO!O", &encoded, &error, &PyDict_Type, &known, &positions))
    return NULL;
  kiln__python_route *self = PyMem_Malloc(sizeof *self);
  if (!self) return PyErr_NoMemory();
  kiln__bytes bytes = {PyBytes_AsString(encoded), (size_t)PyBytes_Size(encoded)};
  bool ok = kiln__read_route(&self->route, bytes) &&
            (positions == Py_None || move_fields(&self->route, positions));
  PyObject *capsule = ok ? PyCapsule_New(self, NULL, free_route) : NULL;
  if (!capsule) {
    PyMem_Free(self);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
  }
  self->error = Py_NewRef(error);
  self->known = Py_NewRef(known);
  return capsule;
}

bool kiln__follow_for_python(const kiln__python_route *self, const kiln__launch *launch) {
  char what[KILN__WHAT_MAX];
  PyThreadState *thread = PyEval_SaveThread();
  kiln__arrival arrival = kiln__follow(&self->route, launch, what);
  PyEval_RestoreThread(thread);
  if (arrival == KILN__THROWN) kiln__raise_thrown(self->error, self->route.name, what);
  return arrival == KILN__LAUNCHED;
}
