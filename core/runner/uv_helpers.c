/* Small wrappers around libuv's processes and pipes. */
#include "runner/uv_helpers.h"

#include "base/procfs.h"

#include <stdlib.h>
#include <sys/prctl.h>

void *kiln__allocate(size_t size) {
  void *memory = calloc(1, size);
  if (!memory) exit(EXIT_FAILURE);
  return memory;
}

int kiln__spawn_self(uv_process_t *process, char **args, uv_stdio_container_t *stdio, int count,
                     uv_exit_cb on_exit) {
  /* /proc/self/exe is the running program, even if an upgrade has replaced its file. */
  uv_process_options_t options = {.file = kiln__has_procfs() ? "/proc/self/exe" : args[0],
                                  .args = args,
                                  .exit_cb = on_exit,
                                  .flags = UV_PROCESS_DETACHED,
                                  .stdio = stdio,
                                  .stdio_count = count};
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  return uv_spawn(uv_default_loop(), process, &options);
}

static void offer_room(uv_handle_t *pipe, size_t size, uv_buf_t *room) {
  char *at = kiln__reserve(&((kiln__input_pipe *)pipe)->received, size);
  *room = uv_buf_init(at, at ? (unsigned)size : 0);
}

static void on_read(uv_stream_t *pipe, ssize_t size, const uv_buf_t *room) {
  kiln__input_pipe *input = (kiln__input_pipe *)pipe;
  (void)room;
  if (size > 0) input->received.size += (size_t)size;
  if (size != 0) input->callback(input, size < 0);
}

int kiln__start_reading(kiln__input_pipe *input, kiln__input_callback *callback) {
  input->callback = callback;
  return uv_read_start((uv_stream_t *)&input->pipe, offer_room, on_read);
}

static void on_sent(uv_write_t *write, int status) {
  (void)status;
  free(write->data);
  free(write);
}

void kiln__send(uv_pipe_t *pipe, kiln__buffer message) {
  if (message.failed) exit(EXIT_FAILURE);
  uv_write_t *write = kiln__allocate(sizeof *write);
  uv_buf_t text = uv_buf_init(message.at, (unsigned)message.size);
  write->data = message.at;
  if (uv_write(write, (uv_stream_t *)pipe, &text, 1, on_sent)) on_sent(write, 0);
}
