/* What the runner does with libuv more than once: whole-buffer streams, and starting itself. */
#pragma once

#include "base/buffer.h"

#include <uv.h>

typedef struct kiln__inlet kiln__inlet;
typedef void kiln__inlet_callback(kiln__inlet *inlet, bool ended);

/* A pipe, and what has come through it and not been consumed. */
struct kiln__inlet {
  uv_pipe_t pipe;
  kiln__buffer received;
  kiln__inlet_callback *callback;
};

int kiln__inlet_start(kiln__inlet *inlet, kiln__inlet_callback *callback);
/* Takes over the buffer. A failure shows as the end of the pipe's reading side. */
void kiln__send(uv_pipe_t *pipe, kiln__buffer message);
/* Starts this program again, in a session of its own. Its orphans fall to this process. */
int kiln__spawn_self(uv_process_t *process, char **args, uv_stdio_container_t *stdio, int count,
                     uv_exit_cb on_exit);
/* Zeroed memory. Without it the runner exits, and its host starts another. */
void *kiln__allocate(size_t size);
