/* Sets up posix_spawn, and polls for the child's exit. */
#include "base/spawn.h"

#include "base/clock.h"
#include "base/environment.h"
#include "base/files.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static void set_descriptors(posix_spawn_file_actions_t *actions, int input) {
  posix_spawn_file_actions_init(actions);
  if (input >= 0) posix_spawn_file_actions_adddup2(actions, input, STDIN_FILENO);
  for (int fd = input < 0 ? STDIN_FILENO : STDOUT_FILENO; fd <= STDERR_FILENO; fd++)
    posix_spawn_file_actions_addopen(actions, fd, "/dev/null", O_RDWR, 0);
  posix_spawn_file_actions_addclosefrom_np(actions, STDERR_FILENO + 1);
}

static void set_signals(posix_spawnattr_t *attributes) {
  sigset_t all, none;
  sigfillset(&all);
  sigemptyset(&none);
  posix_spawnattr_init(attributes);
  posix_spawnattr_setsigdefault(attributes, &all);
  posix_spawnattr_setsigmask(attributes, &none);
  posix_spawnattr_setflags(attributes,
                           POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSIGMASK);
}

static kiln__spawned identify(pid_t pid) {
  return (kiln__spawned){pid, kiln__lift((int)syscall(SYS_pidfd_open, pid, 0))};
}

static void drop_signal_handlers(void) {
  for (int number = 1; number < NSIG; number++) {
    struct sigaction action;
    if (sigaction(number, NULL, &action) == 0 && action.sa_handler != SIG_IGN)
      (void)signal(number, SIG_DFL);
  }
}

bool kiln__fork(kiln__spawned *child, int input) {
  pid_t pid = fork();
  if (pid < 0) return false;
  if (pid > 0) {
    *child = identify(pid);
    return true;
  }
  drop_signal_handlers();
  int null = kiln__lift(open("/dev/null", O_RDWR | O_CLOEXEC));
  dup2(input, STDIN_FILENO);
  if (null >= 0) {
    dup2(null, STDOUT_FILENO);
    dup2(null, STDERR_FILENO);
    close(null);
  }
  *child = (kiln__spawned){.pid = 0, .pidfd = -1};
  return true;
}

bool kiln__spawn(kiln__spawned *child, const char *const argv[], int input) {
  posix_spawn_file_actions_t actions;
  posix_spawnattr_t attributes;
  pid_t pid;
  set_descriptors(&actions, input);
  set_signals(&attributes);
  int error =
      posix_spawn(&pid, argv[0], &actions, &attributes, (char *const *)argv, kiln__environment());
  posix_spawn_file_actions_destroy(&actions);
  posix_spawnattr_destroy(&attributes);
  if (!error) *child = identify(pid);
  errno = error;
  return !error;
}

static bool is_reaped(const kiln__spawned *child) {
  return syscall(SYS_pidfd_send_signal, child->pidfd, 0, NULL, 0) != 0 && errno == ESRCH;
}

void kiln__reap(const kiln__spawned *child, double seconds) {
  double start = kiln__now();
  while (!is_reaped(child)) {
    if (waitpid(child->pid, NULL, WNOHANG) != 0) break;
    double waited = kiln__now() - start;
    if (waited > seconds) kill(child->pid, SIGKILL);
    kiln__sleep(1e-4 + waited / 16); /* Poll less often as the wait grows. */
  }
  kiln__disown(child);
}

void kiln__disown(const kiln__spawned *child) {
  if (child->pidfd >= 0) close(child->pidfd);
}
