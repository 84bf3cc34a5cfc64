/* The libuv chores that several of the runner's files share: reading a pipe into a buffer, writing
 * a buffer to a pipe, and starting another copy of kiln-runner. */
#pragma once

#include "base/buffer.h"

#include <uv.h>

typedef struct kiln__input_pipe kiln__input_pipe;
/* Called when more bytes have arrived, and with `ended` at the end of input or on an error. */
typedef void kiln__input_callback(kiln__input_pipe *input, bool ended);

struct kiln__input_pipe {
  uv_pipe_t pipe;
  kiln__buffer received; /* the bytes that have arrived and are not yet consumed */
  kiln__input_callback *callback;
};

/* Returns 0, or a libuv error. */
int kiln__start_reading(kiln__input_pipe *input, kiln__input_callback *callback);
/* Writes the buffer and then frees it. A failure shows up as the end of the pipe's input. */
void kiln__send(uv_pipe_t *pipe, kiln__buffer message);
/* Starts this program again, in a new session. This process inherits the new one's orphans. Returns
 * 0, or a libuv error. */
int kiln__spawn_self(uv_process_t *process, char **args, uv_stdio_container_t *stdio, int count,
                     uv_exit_cb on_exit);
/* Returns zeroed memory. If there is none the process exits, and the host starts another runner. */
void *kiln__allocate(size_t size);
