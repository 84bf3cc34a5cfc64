/* Keeps the runner's supervisors in a list, and dismisses the least recently used. */
#include "runner/worker/pool.h"

#include "runner/uv_helpers.h"

#include <stdlib.h>
#include <sys/queue.h>
#include <sys/socket.h>
#include <unistd.h>

enum { SUPERVISORS_MAX = 8 };

typedef struct supervisor {
  uv_process_t process;
  TAILQ_ENTRY(supervisor) link;
  kiln__digest identity;
  int channel; /* It is -1 once the supervisor is dismissed. */
  void (*on_killed)(pid_t);
} supervisor;

/* The most recently used supervisor comes first. */
static TAILQ_HEAD(, supervisor) supervisors = TAILQ_HEAD_INITIALIZER(supervisors);

/* Jobs share a worker only if they would all start it in the same way. */
static kiln__digest identity_of(const kiln__job *job, kiln__reader worker) {
  kiln__digest parts[] = {
      kiln__hash(kiln__rest(worker)),           kiln__hash(kiln__rest(job->env)),
      kiln__hash(kiln__rest(job->secrets)),     kiln__hash(kiln__rest(job->inputs)),
      kiln__hash(kiln__text(job->search_path)), kiln__hash(kiln__rest(job->noise))};
  return kiln__hash((kiln__bytes){(const char *)parts, sizeof parts});
}

/* The supervisor exits once the job processes have closed their copies of the channel too. */
static void dismiss(supervisor *each) {
  if (each->channel >= 0) close(each->channel);
  each->channel = -1;
}

static void on_closed(uv_handle_t *process) {
  free(process);
}

static void on_process_exit(uv_process_t *process, int64_t status, int signal) {
  supervisor *ended = (supervisor *)process;
  (void)status;
  dismiss(ended);
  TAILQ_REMOVE(&supervisors, ended, link);
  if (signal) ended->on_killed(process->pid);
  uv_close((uv_handle_t *)process, on_closed);
}

/* Returns the channel to a new supervisor, or -1. */
static int start(const kiln__store *store, kiln__digest identity, void on_killed(pid_t)) {
  kiln__path folder;
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0) return -1;
  supervisor *started = kiln__allocate(sizeof *started);
  *started = (supervisor){.identity = identity, .channel = ends[0], .on_killed = on_killed};
  TAILQ_INSERT_HEAD(&supervisors, started, link);
  char *args[] = {(char *)store->helper, "supervise", kiln__store_folder(store, folder), NULL};
  uv_stdio_container_t channel = {UV_INHERIT_FD, {.fd = ends[1]}};
  int error = kiln__spawn_self(&started->process, args, &channel, 1, on_process_exit);
  close(ends[1]);
  if (error) on_process_exit(&started->process, 0, 0);
  return error ? -1 : ends[0];
}

int kiln__supervisor_channel(const kiln__store *store, const kiln__job *job, kiln__reader worker,
                             void on_killed(pid_t)) {
  if (!kiln__more(&worker)) return -1;
  kiln__digest identity = identity_of(job, worker);
  supervisor *each;
  size_t serving = 0;
  TAILQ_FOREACH(each, &supervisors, link) {
    if (each->channel < 0) continue;
    if (kiln__same(each->identity, identity)) break;
    serving++;
    if (serving == SUPERVISORS_MAX) dismiss(each);
  }
  if (!each) return start(store, identity, on_killed);
  TAILQ_REMOVE(&supervisors, each, link);
  TAILQ_INSERT_HEAD(&supervisors, each, link);
  return each->channel;
}

bool kiln__is_supervisor(pid_t pid) {
  supervisor *each;
  TAILQ_FOREACH(each, &supervisors, link) {
    if (each->process.pid == pid) return true;
  }
  return false;
}

void kiln__dismiss_supervisors(void) {
  supervisor *each;
  TAILQ_FOREACH(each, &supervisors, link) dismiss(each);
}
