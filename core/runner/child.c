#include "runner/child.h"

#include "base/clock.h"
#include "runner/job.h"
#include "runner/streams.h"
#include "runner/worker/supervisors.h"
#include "tracer/descendants.h"

#include <stdlib.h>
#include <sys/queue.h>
#include <unistd.h>

enum { TICK_MILLISECONDS = 250, HANDLES = 4 };
/* How long a job process may go on once cancelled, and past its timeout, when it may be storing. */
enum { GRACE_SECONDS = 2, OVERTIME_SECONDS = 60 };

struct kiln__child {
  LIST_ENTRY(kiln__child) link;
  uv_process_t process;
  uv_pipe_t input;
  kiln__inlet output;
  uv_timer_t watchdog;
  double wake_at, kill_at;
  uv_write_t write;
  int open_handles;
  kiln__child_callback *callback;
  void *context;
};

static LIST_HEAD(, kiln__child) living;

static bool is_ours(pid_t pid) {
  kiln__child *each;
  LIST_FOREACH(each, &living, link) {
    if (each->process.pid == pid) break;
  }
  return each || kiln__is_keeper(pid);
}

/* What a killed child had started has fallen to the runner, and if unwatched is still alive. */
static void end_orphans_of(pid_t pid) {
  kill(-pid, SIGKILL);
  kiln__end_children(is_ours);
}

static void on_closed(uv_handle_t *handle) {
  kiln__child *child = handle->data;
  if (--child->open_handles) return;
  child->callback(child->context, kiln__view(&child->output.received));
  kiln__buffer_free(&child->output.received);
  free(child);
}

static void close_handle(void *handle) {
  if (!uv_is_closing(handle)) uv_close(handle, on_closed);
}

static void on_output(kiln__inlet *output, bool ended) {
  if (ended) close_handle(&output->pipe);
}

static void on_exit_of(uv_process_t *process, int64_t status, int signal) {
  kiln__child *child = process->data;
  (void)status;
  LIST_REMOVE(child, link);
  if (signal) end_orphans_of(process->pid);
  close_handle(&child->process);
  close_handle(&child->input);
  close_handle(&child->watchdog);
}

static uv_stdio_container_t inherited(int fd) {
  return (uv_stdio_container_t){fd < 0 ? UV_IGNORE : UV_INHERIT_FD, {.fd = fd}};
}

static uv_stdio_container_t line_to(const kiln__store *store, const kiln__job *job,
                                    kiln__reader worker) {
  return inherited(kiln__keeper_line(store, job, worker, end_orphans_of));
}

static int spawn(kiln__child *child, const kiln__store *store, const kiln__job *job,
                 kiln__ticket ticket, kiln__tracing tracing) {
  kiln__path folder, slot, mode;
  char *args[] = {(char *)store->helper,
                  "job",
                  kiln__store_folder(store, folder),
                  kiln__format(slot, "%u", ticket.slot),
                  kiln__format(mode, "%d", tracing),
                  NULL};
  uv_stdio_container_t stdio[] = {
      {UV_CREATE_PIPE | UV_READABLE_PIPE, {.stream = (uv_stream_t *)&child->input}},
      {UV_CREATE_PIPE | UV_WRITABLE_PIPE, {.stream = (uv_stream_t *)&child->output.pipe}},
      {UV_IGNORE, {0}},
      [KILN__TICKET_FD] = inherited(ticket.fd),
      [KILN__KEEPER_FD] = line_to(store, job, job->recipe.worker),
      [KILN__SHORTCUT_KEEPER_FD] = line_to(store, job, job->shortcut.worker),
  };
  return kiln__spawn_self(&child->process, args, stdio, KILN__COUNT(stdio), on_exit_of);
}

static void on_written(uv_write_t *write, int status) {
  (void)status;
  close_handle(write->handle);
}

static int send_job(kiln__child *child, kiln__bytes job) {
  uv_buf_t text = uv_buf_init((char *)job.at, (unsigned)job.size);
  return uv_write(&child->write, (uv_stream_t *)&child->input, &text, 1, on_written);
}

/* A job process keeps its own time, but not while it is stopped or stuck. */
static void on_tick(uv_timer_t *timer) {
  kiln__child *child = timer->data;
  double now = kiln__now();
  if (now > child->wake_at)
    uv_process_kill(&child->process, now > child->kill_at ? SIGKILL : SIGCONT);
}

static void start_watchdog(kiln__child *child, double timeout) {
  child->wake_at = kiln__now() + timeout;
  child->kill_at = child->wake_at + OVERTIME_SECONDS;
  uv_timer_init(uv_default_loop(), &child->watchdog);
  uv_timer_start(&child->watchdog, on_tick, TICK_MILLISECONDS, TICK_MILLISECONDS);
}

kiln__child *kiln__child_start(const kiln__store *store, const kiln__job *job, kiln__ticket ticket,
                               kiln__tracing tracing, kiln__child_callback *callback,
                               void *context) {
  kiln__child *child = kiln__allocate(sizeof *child);
  *child = (kiln__child){.open_handles = HANDLES, .callback = callback, .context = context};
  uv_pipe_init(uv_default_loop(), &child->input, 0);
  uv_pipe_init(uv_default_loop(), &child->output.pipe, 0);
  start_watchdog(child, job->timeout);
  LIST_INSERT_HEAD(&living, child, link);
  int error = spawn(child, store, job, ticket, tracing);
  child->process.data = child->input.data = child->output.pipe.data = child->watchdog.data = child;
  if (ticket.fd >= 0) close(ticket.fd);
  if (error) on_exit_of(&child->process, 0, 0);
  if (error || kiln__inlet_start(&child->output, on_output)) close_handle(&child->output.pipe);
  if (!error && send_job(child, job->message)) close_handle(&child->input);
  return child;
}

void kiln__child_cancel(kiln__child *child) {
  double kill_at = kiln__now() + GRACE_SECONDS;
  if (uv_is_closing((uv_handle_t *)&child->process) || child->kill_at < kill_at) return;
  uv_process_kill(&child->process, SIGTERM);
  child->wake_at = 0;
  child->kill_at = kill_at;
}
