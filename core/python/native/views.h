/* A buffer view gives C the memory of a Python array or tensor, and keeps that memory in place for
 * as long as a kernel may use it. It hides which protocol the object has: Python's buffer protocol,
 * DLPack's __dlpack__, or DLPack's exchange API. */
#pragma once

#include "launch/dlpack.h"

#include <Python.h>
#include <stdbool.h>

/* One of the last three fields keeps the memory. With the buffer protocol, the shape and strides
 * are in `buffer` and not in `tensor`. */
typedef struct {
  dl_tensor tensor;
  bool is_read_only;
  const dl_exchange *exchange; /* The API that the tensor came through, if any. */
  Py_buffer buffer;
  dl_versioned *exchanged;
  PyObject *capsule;
} kiln__buffer_view;

/* Fills `view`. On failure it returns false, and sets an exception unless the object has none of
 * the protocols. */
bool kiln__get_view(PyObject *object, kiln__buffer_view *view);
/* The same, for the argument of a launch, whose stream is not yet known. */
bool kiln__get_launch_view(PyObject *object, kiln__buffer_view *view);
void kiln__release_view(kiln__buffer_view *view);

/* Whether the processor can reach the memory. */
bool kiln__is_on_host(const kiln__buffer_view *view);
/* Whether the memory belongs to one GPU. */
bool kiln__is_on_gpu(const kiln__buffer_view *view);
/* Whether the object should be told of a launch's stream, through its __dlpack__. */
bool kiln__takes_stream(const kiln__buffer_view *view);
/* Whether the memory is on a GPU, and its library can say which stream is current there. */
bool kiln__has_work_stream(const kiln__buffer_view *view);
/* Gets that stream, or returns false with an exception set. */
bool kiln__get_work_stream(const kiln__buffer_view *view, void **stream);
/* Whether the elements are whole elements apart, as those of a DLTensor must be. */
bool kiln__has_whole_strides(const kiln__buffer_view *view);
/* Whether the elements are in row-major order with no gaps. */
bool kiln__is_contiguous(const kiln__buffer_view *view);
/* Whether the object is like one of NumPy's scalars, whose memory is the scalar's own bytes. */
bool kiln__is_scalar(const kiln__buffer_view *view);
/* Whether the object is one of ctypes' pointers, whose memory holds an address. */
bool kiln__holds_address(const kiln__buffer_view *view);

/* Implements _calls.view, which _calls.pyi describes. */
PyObject *kiln__view_for_lua(PyObject *module, PyObject *given);
