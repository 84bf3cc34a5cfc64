#include "runner/worker/supervisors.h"

#include "runner/streams.h"

#include <stdlib.h>
#include <sys/queue.h>
#include <sys/socket.h>
#include <unistd.h>

enum { KEEPERS_MAX = 8 };

typedef struct keeper {
  uv_process_t process;
  TAILQ_ENTRY(keeper) link;
  kiln__digest identity;
  int line; /* -1 once dismissed */
  void (*on_killed)(pid_t);
} keeper;

/* The most recently used first. */
static TAILQ_HEAD(, keeper) keepers = TAILQ_HEAD_INITIALIZER(keepers);

static kiln__digest identity_of(const kiln__job *job, kiln__reader worker) {
  kiln__digest parts[] = {kiln__hash(kiln__rest(worker)), kiln__hash(kiln__rest(job->env)),
                          kiln__hash(kiln__rest(job->secrets)), kiln__hash(kiln__rest(job->inputs)),
                          kiln__hash(kiln__text(job->search_path))};
  return kiln__hash((kiln__bytes){(const char *)parts, sizeof parts});
}

static void dismiss(keeper *each) {
  if (each->line >= 0) close(each->line);
  each->line = -1;
}

static void on_closed(uv_handle_t *process) {
  free(process);
}

static void on_exit_of(uv_process_t *process, int64_t status, int signal) {
  keeper *ended = (keeper *)process;
  (void)status;
  dismiss(ended);
  TAILQ_REMOVE(&keepers, ended, link);
  if (signal) ended->on_killed(process->pid);
  uv_close((uv_handle_t *)process, on_closed);
}

static int start(const kiln__store *store, kiln__digest identity, void on_killed(pid_t)) {
  kiln__path folder;
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0) return -1;
  keeper *started = kiln__allocate(sizeof *started);
  *started = (keeper){.identity = identity, .line = ends[0], .on_killed = on_killed};
  TAILQ_INSERT_HEAD(&keepers, started, link);
  char *args[] = {(char *)store->helper, "keep", kiln__store_folder(store, folder), NULL};
  uv_stdio_container_t line = {UV_INHERIT_FD, {.fd = ends[1]}};
  int error = kiln__spawn_self(&started->process, args, &line, 1, on_exit_of);
  close(ends[1]);
  if (error) on_exit_of(&started->process, 0, 0);
  return error ? -1 : ends[0];
}

int kiln__keeper_line(const kiln__store *store, const kiln__job *job, kiln__reader worker,
                      void on_killed(pid_t)) {
  if (!kiln__more(&worker)) return -1;
  kiln__digest identity = identity_of(job, worker);
  keeper *each;
  size_t serving = 0;
  TAILQ_FOREACH(each, &keepers, link) {
    if (each->line >= 0 && kiln__same(each->identity, identity)) break;
    if (each->line >= 0 && ++serving == KEEPERS_MAX) dismiss(each);
  }
  if (!each) return start(store, identity, on_killed);
  TAILQ_REMOVE(&keepers, each, link);
  TAILQ_INSERT_HEAD(&keepers, each, link);
  return each->line;
}

bool kiln__is_keeper(pid_t pid) {
  keeper *each;
  TAILQ_FOREACH(each, &keepers, link) {
    if (each->process.pid == pid) break;
  }
  return each;
}

void kiln__dismiss_keepers(void) {
  keeper *each;
  TAILQ_FOREACH(each, &keepers, link) dismiss(each);
}
