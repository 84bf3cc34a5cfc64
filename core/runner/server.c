/* The runner's event loop: handles the host's requests, and decides when to exit. */
#include "runner/server.h"

#include "base/clock.h"
#include "base/procfs.h"
#include "runner/child.h"
#include "runner/queue.h"
#include "runner/uv_helpers.h"
#include "runner/worker/pool.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
  CHECK_MILLISECONDS = 200,   /* how often the runner checks whether to exit */
  FIRST_REQUEST_SECONDS = 60, /* the idle limit until the host has configured one */
  DYING_SECONDS = 2,          /* how long to wait for a dying host to finish dying */
};

static struct {
  kiln__store store, outer;
  kiln__queue local_queue;
  kiln__queue remote_queue; /* Its jobs only wait for other machines, so they take no core. */
  kiln__input_pipe host;
  pid_t host_pid;
  uv_timer_t check;
  uv_signal_t termination;
  double idle_seconds, last_busy;
} runner;

static void send_reply(const char *kind, double id, kiln__bytes body) {
  kiln__buffer message = {0}, framed = {0};
  kiln__bytes fields = kiln__read_fields(body).pairs;
  size_t start = kiln__open_message(&message);
  kiln__put_text(kiln__put_field(&message, "kind"), kind);
  kiln__put_number(kiln__put_field(&message, "id"), id);
  kiln__append(&message, fields.at, fields.size);
  kiln__close_list(&message, start);
  kiln__put_bytes(&framed, kiln__view(&message));
  framed.failed |= message.failed;
  kiln__buffer_free(&message);
  kiln__send(&runner.host.pipe, framed);
}

static void dispatch(void) {
  kiln__queue_dispatch(&runner.local_queue);
  kiln__queue_dispatch(&runner.remote_queue);
}

/* Disconnects from the host and cancels every job. The loop ends with the last job process. */
static void shut_down(void) {
  if (uv_is_closing((uv_handle_t *)&runner.host.pipe)) return;
  uv_close((uv_handle_t *)&runner.host.pipe, NULL);
  shutdown(STDIN_FILENO, SHUT_RDWR); /* libuv leaves standard descriptors open. */
  uv_close((uv_handle_t *)&runner.check, NULL);
  uv_unref((uv_handle_t *)&runner.termination);
  kiln__queue_cancel_all(&runner.local_queue);
  kiln__queue_cancel_all(&runner.remote_queue);
  dispatch();
  kiln__dismiss_idle_children();
  kiln__dismiss_supervisors();
}

static uint64_t within_slots(uint64_t jobs) {
  return jobs < KILN__SLOTS_MAX ? jobs : KILN__SLOTS_MAX;
}

static bool configure(kiln__fields *request) {
  uint64_t jobs = kiln__take_count(kiln__field(request, "jobs"));
  runner.local_queue.throttle.jobs = within_slots(jobs);
  runner.local_queue.throttle.memory = kiln__take_count(kiln__field(request, "memory"));
  runner.idle_seconds = kiln__take_number(kiln__field(request, "idle"));
  if (kiln__flag(request, "nested"))
    runner.local_queue.tracing = runner.remote_queue.tracing = KILN__TRACED_FROM_OUTSIDE;
  return !request->cursor.bad && jobs > 0;
}

static bool submit(kiln__fields *request, kiln__bytes message) {
  kiln__job job;
  if (!kiln__job_read(kiln__take_bytes(kiln__field(request, "job")), &job)) return false;
  if (!job.remote_jobs && !job.background) return kiln__queue_submit(&runner.local_queue, message);
  runner.remote_queue.throttle.jobs = job.remote_jobs ? within_slots(job.remote_jobs) : 1;
  return kiln__queue_submit(&runner.remote_queue, message);
}

static bool cancel(kiln__fields *request) {
  double id = kiln__take_number(kiln__field(request, "id"));
  kiln__queue_cancel(&runner.local_queue, id);
  kiln__queue_cancel(&runner.remote_queue, id);
  return !request->cursor.bad;
}

/* Returns false if the request is malformed. */
static bool handle_request(kiln__bytes message) {
  kiln__fields request = kiln__read_fields(message);
  const char *kind = kiln__take_text(kiln__field(&request, "kind"));
  if (kiln__equal(kind, "submit")) return submit(&request, message);
  if (kiln__equal(kind, "configure")) return configure(&request);
  if (kiln__equal(kind, "cancel")) return cancel(&request);
  return false;
}

/* Handles every request that has arrived whole. A malformed request ends the connection. */
static void on_host_input(kiln__input_pipe *host, bool ended) {
  kiln__reader in = kiln__read(kiln__view(&host->received));
  while (!ended && kiln__peek(&in) == KILN__TEXT) ended = !handle_request(kiln__take_bytes(&in));
  kiln__consume(&host->received, host->received.size - kiln__rest(in).size);
  runner.last_busy = kiln__now();
  if (ended)
    shut_down();
  else
    dispatch();
}

/* The parent is checked because a fork of the host may keep the socket open after the host dies. */
static void on_check(uv_timer_t *timer) {
  (void)timer;
  bool has_unsent = uv_stream_get_write_queue_size((uv_stream_t *)&runner.host.pipe) > 0;
  bool has_jobs =
      !kiln__queue_is_empty(&runner.local_queue) || !kiln__queue_is_empty(&runner.remote_queue);
  if (has_unsent || has_jobs) runner.last_busy = kiln__now();
  if (getppid() != runner.host_pid || kiln__now() - runner.last_busy > runner.idle_seconds)
    shut_down();
}

static void on_termination(uv_signal_t *handle, int signal) {
  (void)handle, (void)signal;
  shut_down();
}

/* A dying host may close its socket before it releases its liveness lock, and a sweep would then
 * take it for alive. By that time it has lost /proc/PID/exe, and it gives up its children last. */
static void await_dying_host(void) {
  kiln__path link, program;
  if (!kiln__has_procfs()) return;
  kiln__procfs_path(link, runner.host_pid, "exe");
  if (kiln__read_link(link, program) || errno != ENOENT) return;
  double deadline = kiln__now() + DYING_SECONDS;
  while (getppid() == runner.host_pid && kiln__now() < deadline) kiln__sleep(0.001);
}

static void init_queues(kiln__store *slot_store, pid_t client) {
  kiln__queue_init(&runner.local_queue, &runner.store, send_reply);
  runner.local_queue.slots.store = slot_store;
  runner.local_queue.jobserver = kiln__jobserver_join(getenv("MAKEFLAGS"), client);

  kiln__queue_init(&runner.remote_queue, &runner.store, send_reply);
  runner.remote_queue.slots.store = slot_store;
  runner.remote_queue.slots.is_remote = true;
  runner.remote_queue.jobserver.fd = -1;
  runner.remote_queue.throttle.memory = UINT64_MAX;
}

static void run_loop(uv_loop_t *loop) {
  uv_timer_init(loop, &runner.check);
  uv_timer_start(&runner.check, on_check, CHECK_MILLISECONDS, CHECK_MILLISECONDS);
  uv_signal_init(loop, &runner.termination);
  uv_signal_start(&runner.termination, on_termination, SIGTERM);
  uv_pipe_init(loop, &runner.host.pipe, 0);
  runner.idle_seconds = FIRST_REQUEST_SECONDS;
  runner.last_busy = kiln__now();
  if (uv_pipe_open(&runner.host.pipe, STDIN_FILENO) != 0 ||
      kiln__start_reading(&runner.host, on_host_input) != 0)
    shut_down();
  uv_run(loop, UV_RUN_DEFAULT);
}

/* The sweep removes the scratch files of a host that has gone without cleaning up. */
static void sweep_and_close(kiln__store *store) {
  kiln__store_sweep(store);
  kiln__store_close(store);
}

int kiln__serve_main(const char *folder, const char *outer, const char *helper, pid_t client) {
  uv_loop_t *loop = uv_default_loop();
  runner.host_pid = getppid();
  if (!loop || !kiln__store_open(&runner.store, folder, helper)) return EXIT_FAILURE;
  kiln__store_recover(&runner.store);
  bool has_outer = outer[0] && kiln__store_open(&runner.outer, outer, helper);
  init_queues(has_outer ? &runner.outer : &runner.store, client);
  run_loop(loop);
  await_dying_host();
  sweep_and_close(&runner.store);
  if (has_outer) sweep_and_close(&runner.outer);
  return EXIT_SUCCESS;
}
