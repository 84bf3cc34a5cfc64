/* Loans: the memory of an array or tensor, held for as long as a kernel may use it. */
#pragma once

#include "dlpack.h"

#include <Python.h>
#include <stdbool.h>

/* A buffer's shape and strides stay in `buffer`. */
typedef struct {
  dl_tensor tensor;
  bool is_read_only;
  Py_buffer buffer;
  dl_versioned *exchanged;
  PyObject *capsule;
} kiln__loan;

/* By the buffer protocol or DLPack. False if that fails; with no exception if it has neither. */
bool kiln__borrow(PyObject *lender, kiln__loan *loan);
void kiln__give_back(kiln__loan *loan);

bool kiln__is_on_host(const kiln__loan *loan);
bool kiln__is_contiguous(const kiln__loan *loan);
/* Whether the lender is like one of NumPy's scalars, which lend their own bytes. */
bool kiln__is_scalar(const kiln__loan *loan);
/* Whether the lender is one of ctypes' pointers, so that its memory holds an address. */
bool kiln__holds_address(const kiln__loan *loan);

/* _calls.borrow */
PyObject *kiln__borrow_for_lua(PyObject *module, PyObject *lender);
