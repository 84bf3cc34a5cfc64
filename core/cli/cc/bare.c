/* Runs a command without the cache, even after a crash. A handler that calls exec passes its signal
 * mask on, so the caller's mask is kept here. */
#include "cli/cc/bare.h"

#include "base/buffer.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

enum { CANNOT_RUN_STATUS = 126, NOT_FOUND_STATUS = 127 };

static sigset_t signal_mask;

void kiln__run_bare(char **command) {
  execvp(command[0], command);
  int error = errno;
  fprintf(stderr, "kiln-cc: cannot run %s: %s\n", command[0], strerror(error));
  _exit(error == ENOENT ? NOT_FOUND_STATUS : CANNOT_RUN_STATUS);
}

void kiln__on_crash(void (*hand_on)(int)) {
  static const int CRASHES[] = {SIGSEGV, SIGBUS, SIGABRT, SIGFPE, SIGXFSZ};
  struct sigaction action = {.sa_handler = hand_on, .sa_flags = SA_RESETHAND};
  sigprocmask(SIG_BLOCK, NULL, &signal_mask);
  for (size_t i = 0; i < KILN__COUNT(CRASHES); i++) {
    struct sigaction usual;
    sigaction(CRASHES[i], &action, &usual);
    /* The command must inherit a signal as ignored. */
    if (usual.sa_handler == SIG_IGN) sigaction(CRASHES[i], &usual, NULL);
  }
}

void kiln__restore_signal_mask(void) {
  sigprocmask(SIG_SETMASK, &signal_mask, NULL);
}
