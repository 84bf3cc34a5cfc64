/* Starts and monitors job processes, on libuv's loop. */
#include "runner/child.h"

#include "base/clock.h"
#include "runner/job.h"
#include "runner/packets.h"
#include "runner/uv_helpers.h"
#include "runner/worker/pool.h"
#include "tracer/descendants.h"

#include <math.h>
#include <stdlib.h>
#include <sys/queue.h>
#include <unistd.h>

enum {
  TICK_MILLISECONDS = 250,
  HANDLES = 3,           /* the process, its socket and its timer */
  GRACE_SECONDS = 2,     /* how long a cancelled process may take to clean up */
  OVERTIME_SECONDS = 60, /* how long a process may run past its timeout, to store its result */
  IDLE_SECONDS = 2,      /* how long a process waits for another job */
};

struct kiln__child {
  LIST_ENTRY(kiln__child) link;
  uv_process_t process;
  kiln__input_pipe socket;
  uv_timer_t timer;
  double wake_at, kill_at; /* when the process gets SIGCONT, and when it gets SIGKILL */
  double idle_until;       /* when the process is dismissed, if it has no job */
  bool is_ending;          /* The process takes no more jobs. */
  int open_handles;
  kiln__child_callback *callback; /* It is NULL while the process has no job. */
  void *context;
  kiln__child_callback *on_note;
  void *note_context;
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

/* Returns whether a whole result has been received, and if so gives its header. */
static bool read_result(const kiln__buffer *received, kiln__result *result) {
  if (received->size < sizeof *result) return false;
  memcpy(result, received->at, sizeof *result);
  return received->size - sizeof *result >= result->size;
}

/* The callback may give this very process its next job, so the process is made idle first. */
static void end_job(kiln__child *child) {
  kiln__result result;
  kiln__buffer received = child->socket.received;
  kiln__child_callback *callback = child->callback;
  kiln__bytes reply = kiln__text("");
  if (read_result(&received, &result))
    reply = (kiln__bytes){received.at + sizeof result, result.size};
  child->socket.received = (kiln__buffer){0};
  child->callback = child->on_note = NULL;
  child->idle_until = kiln__now() + IDLE_SECONDS;
  child->wake_at = child->kill_at = INFINITY;
  if (callback) callback(child->context, reply);
  kiln__buffer_free(&received);
}

/* The job of a process that is ending is over only when the process has exited, and its socket has
 * been read to the end. So the callback waits for the last handle to close. */
static void on_closed(uv_handle_t *handle) {
  kiln__child *child = handle->data;
  child->open_handles--;
  if (child->open_handles) return;
  end_job(child);
  free(child);
}

static void close_handle(void *handle) {
  if (!uv_is_closing(handle)) uv_close(handle, on_closed);
}

/* Passes on the notes that have been received whole, and drops them from the socket's buffer. */
static void take_notes(kiln__child *child) {
  kiln__buffer *received = &child->socket.received;
  kiln__result result;
  while (read_result(received, &result) && result.is_note) {
    kiln__bytes note = {received->at + sizeof result, result.size};
    if (child->on_note) child->on_note(child->note_context, note);
    kiln__consume(received, sizeof result + result.size);
  }
}

static void on_input(kiln__input_pipe *socket, bool ended) {
  kiln__child *child = socket->pipe.data;
  kiln__result result;
  take_notes(child);
  bool is_whole = read_result(&socket->received, &result);
  if (ended || (is_whole && result.is_last)) child->is_ending = true;
  if (ended) close_handle(&socket->pipe);
  if (is_whole && !child->is_ending) end_job(child);
}

static void on_process_exit(uv_process_t *process, int64_t status, int signal) {
  kiln__child *child = process->data;
  (void)status;
  LIST_REMOVE(child, link);
  child->is_ending = true;
  if (signal) end_orphans_of(process->pid);
  close_handle(&child->process);
  close_handle(&child->timer);
}

/* A job process enforces its own timeout, but cannot do so while it is stopped or stuck. */
static void on_tick(uv_timer_t *timer) {
  kiln__child *child = timer->data;
  double now = kiln__now();
  if (!child->callback && now > child->idle_until) kiln__child_cancel(child);
  if (now > child->wake_at)
    uv_process_kill(&child->process, now > child->kill_at ? SIGKILL : SIGCONT);
}

/* Starts a job process. If that fails, the child's handles are already closing. */
static kiln__child *spawn(const kiln__store *store) {
  kiln__path folder;
  kiln__child *child = kiln__allocate(sizeof *child);
  char *args[] = {(char *)store->helper, "job", kiln__store_folder(store, folder), NULL};
  uv_stdio_container_t stdio[] = {
      {UV_IGNORE, {0}},
      {UV_IGNORE, {0}},
      {UV_IGNORE, {0}},
      [KILN__JOB_SOCKET] = {UV_CREATE_PIPE | UV_READABLE_PIPE | UV_WRITABLE_PIPE,
                            {.stream = (uv_stream_t *)&child->socket.pipe}},
  };
  child->open_handles = HANDLES;
  uv_pipe_init(uv_default_loop(), &child->socket.pipe, 0);
  uv_timer_init(uv_default_loop(), &child->timer);
  uv_timer_start(&child->timer, on_tick, TICK_MILLISECONDS, TICK_MILLISECONDS);
  LIST_INSERT_HEAD(&living, child, link);
  int error = kiln__spawn_self(&child->process, args, stdio, KILN__COUNT(stdio), on_process_exit);
  child->process.data = child->socket.pipe.data = child->timer.data = child;
  if (error) on_process_exit(&child->process, 0, 0);
  if (error || kiln__start_reading(&child->socket, on_input) != 0) on_input(&child->socket, true);
  return child;
}

/* The newest process comes first, so that older ones end if fewer are needed. */
static kiln__child *find_idle(void) {
  kiln__child *each;
  LIST_FOREACH(each, &living, link) {
    if (!each->callback && !each->is_ending) return each;
  }
  return NULL;
}

static void on_written(uv_write_t *write, int status) {
  (void)status;
  free(write);
}

/* The socket is empty between jobs, so the header's packet goes at once, and ahead of the message.
 */
static bool send_assignment(kiln__child *child, kiln__assignment assignment,
                            const int fds[KILN__ASSIGNED_FDS], kiln__bytes message) {
  int socket;
  int sent[KILN__ASSIGNED_FDS];
  size_t count = 0;
  for (int i = 0; i < KILN__ASSIGNED_FDS; i++) {
    if (fds[i] < 0) continue;
    assignment.sent_fds |= 1U << i;
    sent[count++] = fds[i];
  }
  assignment.size = message.size;
  kiln__bytes header = {(const char *)&assignment, sizeof assignment};
  if (uv_fileno((uv_handle_t *)&child->socket.pipe, &socket) != 0) return false;
  if (!kiln__send_packet(socket, header, sent, count)) return false;
  uv_write_t *write = kiln__allocate(sizeof *write);
  uv_buf_t text = uv_buf_init((char *)message.at, (unsigned)message.size);
  int error = uv_write(write, (uv_stream_t *)&child->socket.pipe, &text, 1, on_written);
  if (error) free(write);
  return !error;
}

/* `job` gives the timeout and the workers. The caller sets the child's callback. */
static kiln__child *assign(const kiln__store *store, const kiln__job *job, kiln__slot_lease lease,
                           kiln__assignment assignment, kiln__bytes message) {
  int fds[KILN__ASSIGNED_FDS] = {[KILN__SLOT_LEASE_FD] = lease.fd};
  fds[KILN__SUPERVISOR_FD] = kiln__supervisor_channel(store, job, job->spec.worker, end_orphans_of);
  fds[KILN__SHORTCUT_SUPERVISOR_FD] =
      kiln__supervisor_channel(store, job, job->shortcut.worker, end_orphans_of);
  kiln__child *child = find_idle();
  if (!child) child = spawn(store);
  child->wake_at = kiln__now() + job->timeout;
  child->kill_at = child->wake_at + OVERTIME_SECONDS;
  assignment.slot = lease.slot;
  if (!send_assignment(child, assignment, fds, message)) kiln__child_cancel(child);
  if (lease.fd >= 0) close(lease.fd);
  return child;
}

kiln__child *kiln__child_start(const kiln__store *store, const kiln__job *job,
                               kiln__slot_lease lease, kiln__tracing tracing,
                               kiln__child_callback *callback, void *context) {
  kiln__child *child =
      assign(store, job, lease, (kiln__assignment){.tracing = tracing}, job->message);
  child->callback = callback;
  child->context = context;
  return child;
}

kiln__child *kiln__child_start_group(const kiln__store *store, const kiln__job *unit,
                                     kiln__bytes members, kiln__slot_lease lease,
                                     kiln__child_callback *callback, void *context) {
  kiln__assignment assignment = {.tracing = KILN__TRACEABLE, .is_group = true};
  kiln__child *child = assign(store, unit, lease, assignment, members);
  child->callback = callback;
  child->context = context;
  return child;
}

void kiln__child_hear_notes(kiln__child *child, kiln__child_callback *on_note, void *context) {
  child->on_note = on_note;
  child->note_context = context;
}

void kiln__child_cancel(kiln__child *child) {
  double kill_at = kiln__now() + GRACE_SECONDS;
  child->is_ending = true;
  if (uv_is_closing((uv_handle_t *)&child->process) || child->kill_at < kill_at) return;
  uv_process_kill(&child->process, SIGTERM);
  child->wake_at = 0;
  child->kill_at = kill_at;
}

void kiln__dismiss_idle_children(void) {
  kiln__child *each;
  LIST_FOREACH(each, &living, link) {
    if (!each->callback) kiln__child_cancel(each);
  }
}
