/* Reads the arguments of a launch, and writes down their *traits*: everything about them that Lua's
 * checks and its choice of a variant can depend on. Nothing is judged or classified here. Lua does
 * that for the first launch with some traits, and the traits then serve as the key under which its
 * answer is kept (see launchers.h). So a new check in Lua needs a trait here, unless routes.c makes
 * it as it stores the argument.
 *
 *   any value  its position and its Python type
 *   a number   whether it is 0, 1 or a multiple of 16, and the narrowest type that holds it
 *   memory     its element, its device, its alignment, and whether it is read-only or strided
 *   a resource its identity, and its alignment
 *
 * The value of a constant, and of an argument that a kernel is tuned on, is a trait too. */
#pragma once

#include "frames.h"
#include "views.h"

/* The most values that a launch has, with its options and the backend's keywords. */
enum { KILN__VALUES_MAX = KILN__PARAMETERS_MAX + 16, KILN__KEY_MAX = 4096 };

typedef enum {
  KILN__ABSENT,
  KILN__NONE,
  KILN__SIGNED,   /* An integer that fits an int64_t, or a boolean. */
  KILN__UNSIGNED, /* A larger one. */
  KILN__REAL,
  KILN__ADDRESS, /* An array, a tensor or a resource. */
  KILN__CONSTANT /* A string, or an object that is known by its identity. */
} kiln__form;

typedef struct {
  kiln__form form;
  kiln__word word;
} kiln__argument;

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
  size_t size;
  int gpu;                           /* The device of the first tensor that is on a GPU, or -1. */
  const kiln__buffer_view *producer; /* The first view that has a work stream, or NULL. */
  int type_count, view_count, array_count, buffer_count;
  /* The arrays that take a stream, and the buffers. Both are borrowed. */
  PyObject *arrays[KILN__VALUES_MAX];
  PyObject *buffers[KILN__VALUES_MAX];
  char key[KILN__KEY_MAX];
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
bool kiln__add_bytes(kiln__traits *traits, const void *bytes, size_t size);
bool kiln__add_type(kiln__traits *traits, int position, PyObject *value);
bool kiln__add_argument(kiln__traits *traits, int position, PyObject *value, bool is_exact,
                        kiln__argument *argument);
/* Reads a grid or a block, which is one integer or a list of up to three. */
bool kiln__read_extents(PyObject *value, uint32_t extents[3]);
