/* Checks Python's values against a C function's parameters, and converts each to a word of a frame.
 * A number must fit its type exactly. Memory must have the declared type of element, and must be
 * contiguous, aligned, on the host, and writable unless the parameter is const. */
#pragma once

#include "frames.h"
#include "views.h"

/* A parameter or a result. lua/kiln/front/python/descriptors.lua derives it from a signature. */
typedef struct {
  const char *label; /* Names it in errors, such as "argument 1 of add (int)". */
  int depth;         /* 0 for a number, 1 for a pointer, and 2 for a pointer to pointers. */
  int code, bits;    /* The element's DLPack type. With 0 bits, a pointer accepts any type. */
  int is_const;
  int word; /* Its position in a frame. */
} kiln__parameter;

/* What a call must release: a view for each tensor, and a block for each list of tensors. */
typedef struct {
  int view_count, list_count;
  kiln__buffer_view views[KILN__PARAMETERS_MAX];
  struct kiln__view_list *lists[KILN__PARAMETERS_MAX];
} kiln__held_views;

/* Converts one argument, or returns false with an exception set. In either case it may add to
 * `held`, which the caller releases after the call. */
bool kiln__convert(const kiln__parameter *parameter, PyObject *value, kiln__word *word,
                   kiln__held_views *held);
void kiln__release_views(kiln__held_views *held);
