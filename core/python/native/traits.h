/* Reads the Python values of a launch, and writes their traits to a key, as core/launch/keys.h
 * describes. A resource's identity is a trait too. */
#pragma once

#include "launch/keys.h"
#include "views.h"

/* An instance of _calls.Resource, which is a device, or one of its buffers or streams. */
typedef struct {
  PyObject base;
  uint64_t identity, handle;
  const volatile bool *is_freed; /* Lua sets this. */
  int is_buffer;
} kiln__resource;

/* The traits of one launch. It also holds the views that keep the arguments' memory in place. */
typedef struct {
  PyObject *immutable; /* The classes whose instances may be exact values, in a tuple, or NULL. */
  bool takes_strides;  /* Whether any memory may have strides. The launcher sets these two. */
  int gpu;             /* The device of the first tensor that is on a GPU, or -1. */
  const kiln__buffer_view *producer; /* The first view that has a work stream, or NULL. */
  int type_count, view_count, array_count, buffer_count;
  /* The arrays that take a stream, and the buffers. Both are borrowed. */
  PyObject *arrays[KILN__VALUES_MAX];
  PyObject *buffers[KILN__VALUES_MAX];
  kiln__key key;
  /* The key has the addresses of these types. An immutable value is here too. */
  PyObject *types[KILN__VALUES_MAX];
  kiln__buffer_view views[KILN__VALUES_MAX];
} kiln__traits;

/* Adds the type Resource to the module. */
bool kiln__add_resource_type(PyObject *module);
bool kiln__is_resource(PyObject *value);

void kiln__start_traits(kiln__traits *traits);
void kiln__release_traits(kiln__traits *traits);

/* Returns what kiln.strided has wrapped in a dictionary, borrowed, or NULL for any other value. */
PyObject *kiln__unwrap_strided(PyObject *value);

/* These return false for what only Lua can deal with. They set an exception only if it is one that
 * the caller must see, such as an interrupt. */
bool kiln__add_type(kiln__traits *traits, int position, PyObject *value);
bool kiln__add_argument(kiln__traits *traits, int position, PyObject *value, bool is_exact,
                        kiln__argument *argument);
/* Reads a grid or a block, which is one integer or a list of up to three. */
bool kiln__read_extents(PyObject *value, uint32_t extents[3]);
