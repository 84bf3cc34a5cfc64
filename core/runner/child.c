/* Starts and monitors job processes, on libuv's loop. */
#include "runner/child.h"

#include "base/clock.h"
#include "runner/job.h"
#include "runner/uv_helpers.h"
#include "runner/worker/pool.h"
#include "tracer/descendants.h"

#include <stdlib.h>
#include <sys/queue.h>
#include <unistd.h>

enum {
  TICK_MILLISECONDS = 250,
  HANDLES = 4,           /* the process, its two pipes and its timer */
  GRACE_SECONDS = 2,     /* how long a cancelled process may take to clean up */
  OVERTIME_SECONDS = 60, /* how long a process may run past its timeout, to store its result */
};

struct kiln__child {
  LIST_ENTRY(kiln__child) link;
  uv_process_t process;
  uv_pipe_t input;
  kiln__input_pipe output;
  uv_timer_t timer;
  double wake_at, kill_at; /* when the process gets SIGCONT, and when it gets SIGKILL */
  uv_write_t write;
  int open_handles;
  const char *role;    /* "job" or "group", as main.c takes it */
  kiln__bytes message; /* what the process is sent */
  kiln__child_callback *callback;
  void *context;
};

static LIST_HEAD(, kiln__child) living;

/* Whether the runner started this process itself, rather than inheriting it as an orphan. */
static bool is_own_child(pid_t pid) {
  kiln__child *each;
  LIST_FOREACH(each, &living, link) {
    if (each->process.pid == pid) return true;
  }
  return kiln__is_supervisor(pid);
}

/* The runner inherits whatever a killed child had started. Untraced processes are still alive. */
static void end_orphans_of(pid_t pid) {
  kill(-pid, SIGKILL);
  kiln__end_children(is_own_child);
}

/* The reply is complete only when the process has exited and its output has been read to the end,
 * so the callback waits for the last handle to close. */
static void on_closed(uv_handle_t *handle) {
  kiln__child *child = handle->data;
  child->open_handles--;
  if (child->open_handles) return;
  child->callback(child->context, kiln__view(&child->output.received));
  kiln__buffer_free(&child->output.received);
  free(child);
}

static void close_handle(void *handle) {
  if (!uv_is_closing(handle)) uv_close(handle, on_closed);
}

static void on_output(kiln__input_pipe *output, bool ended) {
  if (ended) close_handle(&output->pipe);
}

static void on_process_exit(uv_process_t *process, int64_t status, int signal) {
  kiln__child *child = process->data;
  (void)status;
  LIST_REMOVE(child, link);
  if (signal) end_orphans_of(process->pid);
  close_handle(&child->process);
  close_handle(&child->input);
  close_handle(&child->timer);
}

static uv_stdio_container_t inherited(int fd) {
  return (uv_stdio_container_t){fd < 0 ? UV_IGNORE : UV_INHERIT_FD, {.fd = fd}};
}

static uv_stdio_container_t channel_to(const kiln__store *store, const kiln__job *job,
                                       kiln__reader worker) {
  return inherited(kiln__supervisor_channel(store, job, worker, end_orphans_of));
}

static int spawn(kiln__child *child, const kiln__store *store, const kiln__job *job,
                 kiln__slot_lease lease, kiln__tracing tracing) {
  kiln__path folder, slot, mode;
  char *args[] = {(char *)store->helper,
                  (char *)child->role,
                  kiln__store_folder(store, folder),
                  kiln__format(slot, "%u", lease.slot),
                  kiln__format(mode, "%d", tracing),
                  NULL};
  uv_stdio_container_t stdio[] = {
      {UV_CREATE_PIPE | UV_READABLE_PIPE, {.stream = (uv_stream_t *)&child->input}},
      {UV_CREATE_PIPE | UV_WRITABLE_PIPE, {.stream = (uv_stream_t *)&child->output.pipe}},
      {UV_IGNORE, {0}},
      [KILN__SLOT_LEASE_FD] = inherited(lease.fd),
      [KILN__SUPERVISOR_FD] = channel_to(store, job, job->spec.worker),
      [KILN__SHORTCUT_SUPERVISOR_FD] = channel_to(store, job, job->shortcut.worker),
  };
  return kiln__spawn_self(&child->process, args, stdio, KILN__COUNT(stdio), on_process_exit);
}

static void on_written(uv_write_t *write, int status) {
  (void)status;
  close_handle(write->handle);
}

static int send_message(kiln__child *child) {
  uv_buf_t text = uv_buf_init((char *)child->message.at, (unsigned)child->message.size);
  return uv_write(&child->write, (uv_stream_t *)&child->input, &text, 1, on_written);
}

/* A job process enforces its own timeout, but cannot do so while it is stopped or stuck. */
static void on_tick(uv_timer_t *timer) {
  kiln__child *child = timer->data;
  double now = kiln__now();
  if (now > child->wake_at)
    uv_process_kill(&child->process, now > child->kill_at ? SIGKILL : SIGCONT);
}

static void start_timer(kiln__child *child, double timeout) {
  child->wake_at = kiln__now() + timeout;
  child->kill_at = child->wake_at + OVERTIME_SECONDS;
  uv_timer_init(uv_default_loop(), &child->timer);
  uv_timer_start(&child->timer, on_tick, TICK_MILLISECONDS, TICK_MILLISECONDS);
}

/* `initial` has the child's role, message and callback. `job` gives its timeout and its workers. */
static kiln__child *start(const kiln__child *initial, const kiln__store *store,
                          const kiln__job *job, kiln__slot_lease lease, kiln__tracing tracing) {
  kiln__child *child = kiln__allocate(sizeof *child);
  *child = *initial;
  child->open_handles = HANDLES;
  uv_pipe_init(uv_default_loop(), &child->input, 0);
  uv_pipe_init(uv_default_loop(), &child->output.pipe, 0);
  start_timer(child, job->timeout);
  LIST_INSERT_HEAD(&living, child, link);
  int error = spawn(child, store, job, lease, tracing);
  child->process.data = child->input.data = child->output.pipe.data = child->timer.data = child;
  if (lease.fd >= 0) close(lease.fd);
  if (error) {
    on_process_exit(&child->process, 0, 0);
    close_handle(&child->output.pipe);
    return child;
  }
  if (kiln__start_reading(&child->output, on_output) != 0) close_handle(&child->output.pipe);
  if (send_message(child) != 0) close_handle(&child->input);
  return child;
}

kiln__child *kiln__child_start(const kiln__store *store, const kiln__job *job,
                               kiln__slot_lease lease, kiln__tracing tracing,
                               kiln__child_callback *callback, void *context) {
  kiln__child child = {
      .role = "job", .message = job->message, .callback = callback, .context = context};
  return start(&child, store, job, lease, tracing);
}

kiln__child *kiln__child_start_group(const kiln__store *store, const kiln__job *unit,
                                     kiln__bytes members, kiln__slot_lease lease,
                                     kiln__child_callback *callback, void *context) {
  kiln__child child = {
      .role = "group", .message = members, .callback = callback, .context = context};
  return start(&child, store, unit, lease, KILN__TRACEABLE);
}

void kiln__child_cancel(kiln__child *child) {
  double kill_at = kiln__now() + GRACE_SECONDS;
  if (uv_is_closing((uv_handle_t *)&child->process) || child->kill_at < kill_at) return;
  uv_process_kill(&child->process, SIGTERM);
  child->wake_at = 0;
  child->kill_at = kill_at;
}
