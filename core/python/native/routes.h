/* A *route* is Lua's record of a launch that it has checked and made: which function it called, in
 * which context, and where it stored each argument. Following the route repeats the launch with
 * other values. lua/kiln/front/python/routes.lua describes routes, and _calls.pyi their fields. */
#pragma once

#include "traits.h"

/* The functions of a GPU's driver. A driver has either the three for contexts or the two for
 * devices, and each function returns 0 for success. */
typedef struct {
  int (*launch)(const void *function, unsigned x, unsigned y, unsigned z, unsigned w, unsigned h,
                unsigned d, unsigned shared, const void *stream, void **arguments, void **extra);
  int (*context_id)(const void *context, uint64_t *id);
  int (*push)(const void *context);
  int (*pop)(void **context);
  int (*get_device)(int *index);
  int (*set_device)(int index);
} kiln__driver;

typedef struct kiln__route kiln__route;

/* What varies from one launch to the next. */
typedef struct {
  const kiln__argument *arguments; /* By the position of their parameters. */
  int count;
  uint32_t grid[3];
  const void *stream;
  uint64_t current; /* The thread's context, from kiln__current_context. */
} kiln__launch;

/* Implements _calls.route, which returns a capsule of a kiln__route. */
PyObject *kiln__new_route(PyObject *module, PyObject *given, PyObject *named);

/* Returns the route's driver, whose functions are null if it is for the processor. */
const kiln__driver *kiln__driver_of(const kiln__route *route);
/* Returns a borrowed dictionary of the arguments that the route's launches leave out. */
PyObject *kiln__known_arguments(const kiln__route *route);

/* Identifies this thread's context, or returns false if it has none. */
bool kiln__current_context(const kiln__driver *driver, uint64_t *id);

/* Makes a launch, and lets other threads run meanwhile. If the kernel throws, this returns false
 * with an exception set. If an argument does not fit or the driver fails, nothing has been
 * launched, and it returns false with no exception, so that Lua can try the launch and word the
 * error. */
bool kiln__follow(const kiln__route *route, const kiln__launch *launch);
