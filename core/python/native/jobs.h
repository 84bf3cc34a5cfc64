/* Gives Python the engines and jobs of kiln.h, as objects that own them. Each is closed or released
 * only when its object is collected, so none can be used afterwards, and a job keeps its engine
 * open. _calls.pyi describes the types Engine and Job.
 *
 * A function of kiln.h that may wait is called without the GIL. The others keep it, which stops
 * other threads from changing the environment while the function reads it. */
#pragma once

#include <Python.h>
#include <stdbool.h>

bool kiln__add_job_types(PyObject *module);

/* Implements _calls.link. */
PyObject *kiln__link_library(PyObject *module, PyObject *given);
