/* kiln-runner, the helper program that the library starts. It is not for users. */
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
  signal(SIGXFSZ, SIG_IGN); /* A write that fails is handled like a full disk. */
  prctl(PR_SET_NAME, "kiln-runner");
  if (argc < 3 || chdir("/") != 0) return EXIT_FAILURE;
  if (kiln__equal(argv[1], "serve") && argc == 5)
    return kiln__serve_main(argv[2], argv[3], argv[0], (pid_t)strtol(argv[4], NULL, 10));
  if (kiln__equal(argv[1], "keep")) return kiln__keeper_main(argv[2], argv[0]);
  if (kiln__equal(argv[1], "repair")) return repair_main(argv[2]);
  if (!kiln__equal(argv[1], "job") || argc != 5) return EXIT_FAILURE;
  return kiln__job_main(argv[2], argv[0], (unsigned)strtoul(argv[3], NULL, 10),
                        (kiln__tracing)strtoul(argv[4], NULL, 10));
}
