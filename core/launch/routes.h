/* A *route* is Lua's record of a launch that it has checked and made: which function it called, in
 * which context, and where it stored each argument. Following the route repeats the launch with
 * other values, and with no Lua. libkiln and the Python package each keep routes under the keys of
 * keys.h. lua/kiln/front/embed/routes.lua writes a route in the wire encoding:
 *
 *   route   = name, function, catcher, frame, list of field, [gpu]
 *   field   = list of the members of a kiln__field
 *   gpu     = driver, context, context's id, block's three sizes, shared bytes
 *
 * An address and an id are texts of 8 bytes. `frame` is the structure of arguments as Lua filled
 * it, and `driver` is the bytes of a kiln__driver. */
#pragma once

#include "base/buffer.h"
#include "launch/keys.h"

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

/* A field of the structure from which a kernel takes its arguments. */
typedef struct {
  int16_t position; /* That of the argument which fills it, or -1 if it keeps the recorded bytes. */
  uint16_t offset;
  uint8_t code, bits;
  uint64_t divisor; /* A power of two that the value must be a multiple of. */
} kiln__field;

/* A kernel keeps at most KILN__ROUTES_MAX routes, so that its memory is bounded. */
enum { KILN__ROUTES_MAX = 4096, KILN__NAME_MAX = 256 };
enum { KILN__GRID_WORDS = 3, KILN__FRAME_WORDS = KILN__GRID_WORDS + KILN__VALUES_MAX };

typedef struct {
  const void *function;   /* On the host it takes the frame's address. On a GPU it is a handle. */
  kiln__catcher *catcher; /* It is null if no code that can throw has been loaded. */
  kiln__driver driver;    /* Its functions are null on the host. */
  const void *context;
  uint64_t context_id;
  unsigned block[3], shared;
  size_t frame_size;
  int count;
  kiln__field fields[KILN__VALUES_MAX];
  kiln__word frame[KILN__FRAME_WORDS];
  char name[KILN__NAME_MAX]; /* What errors call the function. */
} kiln__route;

/* What varies from one launch to the next. */
typedef struct {
  const kiln__argument *arguments; /* By the position of their parameters. */
  int count;
  uint32_t grid[3];
  const void *stream;
  uint64_t current; /* The thread's context, from kiln__key_place. */
} kiln__launch;

/* Returns false if the route is too large to keep. */
bool kiln__read_route(kiln__route *route, kiln__bytes encoded);

/* The `current` of a thread that has no context. */
#define KILN__NO_CONTEXT UINT64_MAX

/* Sets a GPU launch's `current`, and adds that to the key. Whether the stream is the default one is
 * a trait too, because Lua keeps a module that a graph may have. */
bool kiln__key_place(kiln__key *key, const kiln__driver *driver, kiln__launch *launch);

/* KILN__DECLINED means that an argument does not fit or the driver has failed. Nothing has then
 * been launched, so Lua can try the launch and word the error. */
typedef enum { KILN__LAUNCHED, KILN__DECLINED, KILN__THROWN } kiln__arrival;

/* Makes a launch. An exception's text is written to `what`, which has KILN__WHAT_MAX bytes. */
kiln__arrival kiln__follow(const kiln__route *route, const kiln__launch *launch, char *what);
