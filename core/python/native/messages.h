/* Converts between Python's values and the kiln_values of kiln.h.
 *
 * C knows only the types that kiln.h has too. For any other value a Message asks its method
 * `_replace`, so core/python/kiln/_values.py has the rules for those, and words their errors.
 * _calls.pyi describes the types Value and Message. */
#pragma once

#include "kiln.h"

#include <Python.h>

/* An object that carries its own kiln_value. */
typedef struct {
  PyObject base;
  kiln_value value;
} kiln__value_object;

/* A Message has `count` values, and keeps alive everything that they point to. */
typedef struct {
  PyObject base;
  kiln_value *values;
  size_t count;
  PyObject *kept;                  /* A list of the texts and jobs. */
  struct kiln__item_block *blocks; /* The items of the lists and tables. */
} kiln__message_object;

extern PyTypeObject *kiln__value_type, *kiln__message_type;

bool kiln__add_message_types(PyObject *module);
/* Ends the deallocation of an instance of one of the module's types. */
void kiln__free_object(PyObject *object);

/* Returns a copy of a value. Unless `revive` is None, each dictionary that has a key which begins
 * with a NUL is replaced by what `revive` returns for it. */
PyObject *kiln__to_python(const kiln_value *value, PyObject *revive);
