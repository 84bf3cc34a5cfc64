/* kiln-runner is the program that does a host's builds, so that the host never forks, traces or
 * waits for a compiler itself. The library starts it; users do not. It has four roles:
 *
 *   kiln-runner serve FOLDER OUTER CLIENT   the runner, which queues one host's jobs (server.h)
 *   kiln-runner job FOLDER                  a process that runs one job at a time (job.h)
 *   kiln-runner supervise FOLDER            the tracer of one warm worker (worker/supervisor.h)
 *   kiln-runner repair FOLDER               rebuilds a damaged index (store/repair.h)
 *
 * FOLDER is the cache folder. */
#include "runner/job.h"
#include "runner/server.h"
#include "runner/worker/supervisor.h"
#include "store/repair.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

static int repair_main(const char *folder) {
  static kiln__store store;
  bool ok = kiln__store_open(&store, folder, "") && store.writable && kiln__rebuild_index(&store);
  kiln__store_close(&store);
  return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}

int main(int argc, char **argv) {
  signal(SIGPIPE, SIG_IGN);
  signal(SIGXFSZ, SIG_IGN); /* A write past the limit on file size is handled like a full disk. */
  prctl(PR_SET_NAME, "kiln-runner");
  if (argc < 3 || chdir("/") != 0) return EXIT_FAILURE;
  const char *helper = argv[0];
  const char *role = argv[1];
  const char *folder = argv[2];
  if (kiln__equal(role, "serve") && argc == 5) {
    const char *outer = argv[3];
    pid_t client = (pid_t)strtol(argv[4], NULL, 10);
    return kiln__serve_main(folder, outer, helper, client);
  }
  if (kiln__equal(role, "job")) return kiln__job_main(folder, helper);
  if (kiln__equal(role, "supervise")) return kiln__supervisor_main(folder, helper);
  if (kiln__equal(role, "repair")) return repair_main(folder);
  return EXIT_FAILURE;
}
