/* Calls the functions of kiln.h for Python, as jobs.h describes. */
#include "jobs.h"

#include "messages.h"

#include <dlfcn.h>
#include <string.h>
#include <structmember.h>

/* libkiln is loaded by its path. If it were linked, a process that had another installation's
 * libkiln would give that one to the package. */
/* clang-format off */
#define FUNCTIONS(X) \
  X(version) X(error_free) X(open) X(close) X(request_new) X(request_put) X(submit) X(run) \
  X(call) X(release) X(wait) X(result) X(fd) X(next)
/* clang-format on */

static struct {
#define DECLARE(name) __typeof__(kiln_##name)(*(name));
  FUNCTIONS(DECLARE)
} kiln;

static PyObject *make_error; /* This takes the four texts of a kiln_error. */
static PyTypeObject *engine_type, *job_type;

PyObject *kiln__link_library(PyObject *module, PyObject *given) {
  const char *path;
  PyObject *maker;
  (void)module;
  if (!PyArg_ParseTuple(given, "yO", &path, &maker)) return NULL;
  void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  bool ok = library != NULL;
#define FIND(name)                                                                                 \
  if (ok) kiln.name = (__typeof__(kiln.name))dlsym(library, "kiln_" #name);                        \
  ok = ok && kiln.name;
  FUNCTIONS(FIND)
  if (!ok) return PyErr_Format(PyExc_OSError, "%s", dlerror());
  make_error = Py_NewRef(maker);
  return PyUnicode_FromString(kiln.version());
}

static PyObject *decode(const char *text) {
  return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace");
}

/* Raises an error and frees it. Returns NULL. */
static PyObject *raise_error(kiln_error *error) {
  PyObject *made =
      PyObject_CallFunction(make_error, "NNNN", decode(error->kind), decode(error->message),
                            decode(error->command), decode(error->log));
  kiln.error_free(error);
  if (made) PyErr_SetObject((PyObject *)Py_TYPE(made), made);
  Py_XDECREF(made);
  return NULL;
}

/* Nothing is closed or released once Python is exiting, when a daemon thread or a later exit
 * handler may still be running a kernel. */
static bool is_exiting(void) {
  return !Py_IsInitialized();
}

/* Engines ************************************************************************************* */

typedef struct {
  PyObject base;
  kiln_engine *engine;
} engine_object;

static kiln_engine *engine_of(PyObject *object) {
  return ((engine_object *)object)->engine;
}

static PyObject *new_engine(PyTypeObject *type, PyObject *given, PyObject *named) {
  kiln_error *error = NULL;
  if (!make_error) return PyErr_Format(PyExc_RuntimeError, "libkiln has not been loaded");
  engine_object *self = (engine_object *)PyType_GenericNew(type, given, named);
  if (!self) return NULL;
  self->engine = kiln.open(NULL, &error);
  if (self->engine) return &self->base;
  Py_DECREF(&self->base);
  return raise_error(error);
}

static void free_engine(PyObject *self) {
  if (engine_of(self) && !is_exiting()) {
    PyThreadState *thread = PyEval_SaveThread();
    kiln.close(engine_of(self));
    PyEval_RestoreThread(thread);
  }
  kiln__free_object(self);
}

static PyObject *get_descriptor(PyObject *self, PyObject *unused) {
  (void)unused;
  return PyLong_FromLong(kiln.fd(engine_of(self)));
}

static PyObject *next_finished(PyObject *self, PyObject *unused) {
  (void)unused;
  return PyLong_FromVoidPtr(kiln.next(engine_of(self)));
}

/* Jobs **************************************************************************************** */

/* The collector is not told of `engine`, so the engine outlives the job even in a cycle. */
typedef struct {
  kiln__value_object base;
  PyObject *engine;
} job_object;

/* Returns NULL if the job has not been started. */
static kiln_job *job_of(PyObject *object) {
  return ((job_object *)object)->base.value.job;
}

static PyObject *new_job(PyTypeObject *type, PyObject *given, PyObject *named) {
  PyObject *engine;
  if (!PyArg_ParseTuple(given, "O!", engine_type, &engine)) return NULL;
  job_object *self = (job_object *)PyType_GenericNew(type, given, named);
  if (!self) return NULL;
  self->base.value.type = KILN_JOB;
  self->engine = Py_NewRef(engine);
  return (PyObject *)self;
}

/* `new_job` has done it all, and the initialiser of a Value would overwrite the job. */
static int init_job(PyObject *self, PyObject *given, PyObject *named) {
  (void)self, (void)given, (void)named;
  return 0;
}

static void free_job(PyObject *self) {
  if (!is_exiting()) kiln.release(job_of(self));
  Py_DECREF(((job_object *)self)->engine);
  kiln__free_object(self);
}

/* Makes the object the owner of a new job before any Python runs, so Ctrl-C cannot leak the job. */
static PyObject *adopt(PyObject *self, kiln_job *job) {
  if (!job) return PyErr_Format(PyExc_MemoryError, "there was no memory or thread for a job");
  ((job_object *)self)->base.value.job = job;
  return Py_NewRef(self);
}

static PyObject *submit(PyObject *self, PyObject *given) {
  const kiln__message_object *message;
  if (!PyArg_ParseTuple(given, "O!", kiln__message_type, &message)) return NULL;
  const kiln_value *values = message->values;
  kiln_request *request = kiln.request_new(values[0].text);
  for (size_t i = 1; i + 1 < message->count; i += 2)
    kiln.request_put(request, values[i].text, &values[i + 1]);
  return adopt(self, kiln.submit(engine_of(((job_object *)self)->engine), request));
}

static PyObject *run(PyObject *self, PyObject *given) {
  const kiln__message_object *message;
  const char *script;
  if (!PyArg_ParseTuple(given, "sO!", &script, kiln__message_type, &message)) return NULL;
  kiln_engine *engine = engine_of(((job_object *)self)->engine);
  return adopt(self, kiln.run(engine, script, message->values, message->count));
}

static PyObject *call(PyObject *self, PyObject *given) {
  const kiln__message_object *message;
  const char *member;
  PyObject *callee;
  if (!PyArg_ParseTuple(given, "O!sO!", job_type, &callee, &member, kiln__message_type, &message))
    return NULL;
  PyThreadState *thread = PyEval_SaveThread();
  kiln_job *job = kiln.call(job_of(callee), member, message->values, message->count);
  PyEval_RestoreThread(thread);
  return adopt(self, job);
}

static PyObject *is_done(PyObject *self, PyObject *unused) {
  (void)unused;
  return PyBool_FromLong(kiln.wait(job_of(self), 0, NULL) != KILN_PENDING);
}

static PyObject *block(PyObject *self, PyObject *limit) {
  double seconds = limit == Py_None ? KILN_FOREVER : PyFloat_AsDouble(limit);
  if (PyErr_Occurred()) return NULL;
  PyThreadState *thread = PyEval_SaveThread();
  kiln_status status = kiln.wait(job_of(self), seconds, NULL);
  PyEval_RestoreThread(thread);
  return PyBool_FromLong(status != KILN_PENDING);
}

static PyObject *read_result(PyObject *self, PyObject *given) {
  kiln_error *error = NULL;
  PyObject *revive;
  int is_bytes;
  if (!PyArg_ParseTuple(given, "Op", &revive, &is_bytes)) return NULL;
  PyThreadState *thread = PyEval_SaveThread();
  const kiln_value *result = kiln.result(job_of(self), &error);
  PyEval_RestoreThread(thread);
  if (!result) return raise_error(error);
  if (is_bytes && result->type == KILN_TEXT)
    return PyBytes_FromStringAndSize(result->text, (Py_ssize_t)result->size);
  return kiln__to_python(result, revive);
}

bool kiln__add_job_types(PyObject *module) {
  enum { FLAGS = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE };
  static PyMethodDef engine_methods[] = {
      {"fileno", get_descriptor, METH_NOARGS, NULL},
      {"next_finished", next_finished, METH_NOARGS, NULL},
      {NULL, NULL, 0, NULL},
  };
  static PyMethodDef job_methods[] = {
      {"submit", submit, METH_VARARGS, NULL},
      {"run", run, METH_VARARGS, NULL},
      {"call", call, METH_VARARGS, NULL},
      {"is_done", is_done, METH_NOARGS, NULL},
      {"block", block, METH_O, NULL},
      {"read", read_result, METH_VARARGS, NULL},
      {NULL, NULL, 0, NULL},
  };
  static PyMemberDef job_members[] = {
      {"engine", T_OBJECT, offsetof(job_object, engine), READONLY, NULL},
      {"address", T_ULONG, offsetof(job_object, base.value.job), READONLY, NULL},
      {NULL, 0, 0, 0, NULL},
  };
  static PyType_Slot engine_slots[] = {{Py_tp_new, (void *)new_engine},
                                       {Py_tp_dealloc, (void *)free_engine},
                                       {Py_tp_methods, engine_methods},
                                       {0, NULL}};
  static PyType_Slot job_slots[] = {
      {Py_tp_new, (void *)new_job},      {Py_tp_init, (void *)init_job},
      {Py_tp_dealloc, (void *)free_job}, {Py_tp_methods, job_methods},
      {Py_tp_members, job_members},      {0, NULL}};
  static PyType_Spec engine = {"kiln._calls.Engine", sizeof(engine_object), 0, FLAGS, engine_slots};
  static PyType_Spec job = {"kiln._calls.Job", sizeof(job_object), 0, FLAGS, job_slots};
  engine_type = (PyTypeObject *)PyType_FromSpec(&engine);
  if (!engine_type || PyModule_AddType(module, engine_type) < 0) return false;
  job_type = (PyTypeObject *)PyType_FromSpecWithBases(&job, (PyObject *)kiln__value_type);
  return job_type && PyModule_AddType(module, job_type) == 0;
}
