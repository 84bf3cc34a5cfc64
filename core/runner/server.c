#include "runner/server.h"

#include "base/clock.h"
#include "base/procfs.h"
#include "runner/queue.h"
#include "runner/streams.h"
#include "runner/worker/supervisors.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

enum { CHECK_MILLISECONDS = 200, FIRST_WORD_SECONDS = 60, DYING_SECONDS = 2 };

static struct {
  kiln__store store, outer;
  kiln__queue queue;
  kiln__queue far_queue; /* of jobs that only wait on other machines, and so take no core */
  kiln__inlet host;
  pid_t host_pid;
  uv_timer_t check;
  uv_signal_t termination;
  double idle_seconds, last_busy;
} runner;

static void reply(double id, kiln__bytes answer) {
  kiln__buffer message = {0}, framed = {0};
  kiln__put_number(&message, id);
  kiln__put_bytes(&message, answer);
  kiln__put_bytes(&framed, kiln__view(&message));
  framed.failed |= message.failed;
  kiln__buffer_free(&message);
  kiln__send(&runner.host.pipe, framed);
}

static void dispatch(void) {
  kiln__queue_dispatch(&runner.queue);
  kiln__queue_dispatch(&runner.far_queue);
}

/* The loop runs on until the last job process has ended. */
static void wind_down(void) {
  if (uv_is_closing((uv_handle_t *)&runner.host.pipe)) return;
  uv_close((uv_handle_t *)&runner.host.pipe, NULL);
  shutdown(STDIN_FILENO, SHUT_RDWR); /* libuv leaves standard descriptors open. */
  uv_close((uv_handle_t *)&runner.check, NULL);
  uv_unref((uv_handle_t *)&runner.termination);
  kiln__queue_cancel_all(&runner.queue);
  kiln__queue_cancel_all(&runner.far_queue);
  dispatch();
  kiln__dismiss_keepers();
}

static uint64_t within_slots(uint64_t jobs) {
  return jobs < KILN__SLOTS_MAX ? jobs : KILN__SLOTS_MAX;
}

static bool configure(kiln__reader *in) {
  uint64_t jobs = kiln__take_count(in);
  runner.queue.throttle.jobs = within_slots(jobs);
  runner.queue.throttle.memory = kiln__take_count(in);
  runner.idle_seconds = kiln__take_number(in);
  if (kiln__take_count(in))
    runner.queue.tracing = runner.far_queue.tracing = KILN__TRACED_FROM_OUTSIDE;
  return !in->bad && jobs > 0;
}

static bool submit(kiln__reader message) {
  kiln__reader in = message;
  kiln__job job;
  kiln__take_number(&in); /* its id */
  kiln__take_number(&in); /* its priority */
  if (!kiln__job_read(kiln__take_bytes(&in), &job)) return false;
  if (job.elsewhere) runner.far_queue.throttle.jobs = within_slots(job.elsewhere);
  return kiln__queue_submit(job.elsewhere ? &runner.far_queue : &runner.queue, message);
}

static bool cancel(kiln__reader message) {
  double id = kiln__take_number(&message);
  kiln__queue_cancel(&runner.queue, id);
  kiln__queue_cancel(&runner.far_queue, id);
  return !message.bad;
}

static bool obey(kiln__reader message) {
  const char *verb = kiln__take_text(&message);
  if (kiln__equal(verb, "submit")) return submit(message);
  if (kiln__equal(verb, "configure")) return configure(&message);
  return kiln__equal(verb, "cancel") && cancel(message);
}

static void on_host(kiln__inlet *host, bool ended) {
  kiln__reader in = kiln__read(kiln__view(&host->received));
  while (!ended && kiln__peek(&in) == KILN__TEXT) ended = !obey(kiln__read(kiln__take_bytes(&in)));
  kiln__consume(&host->received, host->received.size - kiln__rest(in).size);
  runner.last_busy = kiln__now();
  if (ended)
    wind_down();
  else
    dispatch();
}

/* A fork of the host may keep the socket open after the host itself has died. */
static void on_check(uv_timer_t *timer) {
  (void)timer;
  bool has_unsent = uv_stream_get_write_queue_size((uv_stream_t *)&runner.host.pipe) > 0;
  bool is_idle = kiln__queue_is_empty(&runner.queue) && kiln__queue_is_empty(&runner.far_queue);
  if (has_unsent || !is_idle) runner.last_busy = kiln__now();
  if (getppid() != runner.host_pid || kiln__now() - runner.last_busy > runner.idle_seconds)
    wind_down();
}

static void on_termination(uv_signal_t *handle, int signal) {
  (void)handle, (void)signal;
  wind_down();
}

/* A dying host may close its socket before it lets go of its lock, and would then look alive to a
 * sweep. It has lost its program by then, and gives up its children last. */
static void await_dying_host(void) {
  kiln__path link, program;
  if (!kiln__has_procfs()) return;
  if (kiln__read_link(kiln__procfs_path(link, runner.host_pid, "exe"), program) || errno != ENOENT)
    return;
  double deadline = kiln__now() + DYING_SECONDS;
  while (getppid() == runner.host_pid && kiln__now() < deadline) kiln__sleep(0.001);
}

int kiln__serve_main(const char *folder, const char *outer, const char *helper, pid_t customer) {
  uv_loop_t *loop = uv_default_loop();
  runner.host_pid = getppid();
  if (!loop || !kiln__store_open(&runner.store, folder, helper)) return EXIT_FAILURE;
  kiln__store_recover(&runner.store);
  kiln__queue_init(&runner.queue, &runner.store, reply);
  kiln__queue_init(&runner.far_queue, &runner.store, reply);
  bool has_outer = outer[0] && kiln__store_open(&runner.outer, outer, helper);
  if (has_outer) runner.queue.slots.store = runner.far_queue.slots.store = &runner.outer;
  runner.far_queue.slots.is_far = true;
  runner.far_queue.jobserver.fd = -1;
  runner.far_queue.throttle.memory = UINT64_MAX;
  runner.queue.jobserver = kiln__jobserver_join(getenv("MAKEFLAGS"), customer);
  uv_timer_init(loop, &runner.check);
  uv_timer_start(&runner.check, on_check, CHECK_MILLISECONDS, CHECK_MILLISECONDS);
  uv_signal_init(loop, &runner.termination);
  uv_signal_start(&runner.termination, on_termination, SIGTERM);
  uv_pipe_init(loop, &runner.host.pipe, 0);
  runner.idle_seconds = FIRST_WORD_SECONDS;
  runner.last_busy = kiln__now();
  if (uv_pipe_open(&runner.host.pipe, STDIN_FILENO) || kiln__inlet_start(&runner.host, on_host))
    wind_down();
  uv_run(loop, UV_RUN_DEFAULT);
  await_dying_host();
  kiln__store_sweep(&runner.store); /* The host may have gone without clearing up. */
  kiln__store_close(&runner.store);
  if (has_outer) {
    kiln__store_sweep(&runner.outer);
    kiln__store_close(&runner.outer);
  }
  return EXIT_SUCCESS;
}
