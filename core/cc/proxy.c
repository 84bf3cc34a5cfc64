/* Forks kiln-cc into a proxy and a tracer, as proxy.h describes. The parent waits on a signalfd and
 * a pipe. The child keeps the same signals blocked. */
#include "cc/proxy.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SIGNAL_STATUS = 128 }; /* A shell adds this to a signal's number to make an exit status. */

static const int FORWARDED[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGALRM, SIGUSR1, SIGUSR2};

void kiln__end_as(int status) {
  sigset_t one;
  if (WIFEXITED(status)) _exit(WEXITSTATUS(status));
  int number = WTERMSIG(status);
  setrlimit(RLIMIT_CORE, &(struct rlimit){0}); /* A dump would replace the command's own. */
  signal(number, SIG_DFL);
  sigemptyset(&one);
  sigaddset(&one, number);
  sigprocmask(SIG_UNBLOCK, &one, NULL);
  raise(number);
  _exit(SIGNAL_STATUS + number);
}

static bool is_ignored(int number) {
  struct sigaction action;
  return sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_IGN;
}

/* A terminal sends its keys' signals to the whole process group, so the command has those already.
 * Once the command has ended, a signal comes too late to matter. */
static void forward(kiln__proxy *proxy, const struct signalfd_siginfo *received) {
  int number = (int)received->ssi_signo;
  pid_t command = proxy->progress.pid;
  bool is_from_key = received->ssi_code == SI_KERNEL && (number == SIGINT || number == SIGQUIT);
  if (!is_ignored(number)) proxy->is_signalled = true;
  if (command && !is_from_key) kill(command, number);
  if (!command && !proxy->has_status && !is_ignored(number)) kiln__end_as(W_EXITCODE(0, number));
}

static void wait_for_child(kiln__proxy *proxy, int signals, int release) {
  enum { SIGNALS, RELEASE, SOURCES };
  struct pollfd sources[SOURCES] = {
      [SIGNALS] = {signals, POLLIN, 0}, [RELEASE] = {release, POLLIN, 0}};
  while (TEMP_FAILURE_RETRY(poll(sources, SOURCES, -1)) > 0 && !sources[RELEASE].revents) {
    struct signalfd_siginfo received;
    if (read(signals, &received, sizeof received) == sizeof received) forward(proxy, &received);
  }
}

/* The child learns of a write to a closed pipe, or past the limit on file size, from errno. */
static kiln__proxy *become_child(kiln__proxy *proxy, pid_t parent) {
  sigset_t more;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(EXIT_FAILURE);
  sigemptyset(&more);
  sigaddset(&more, SIGPIPE);
  sigaddset(&more, SIGXFSZ);
  sigprocmask(SIG_BLOCK, &more, NULL);
  return proxy;
}

kiln__proxy *kiln__start_proxy(int *status) {
  sigset_t forwarded;
  int ends[2];
  pid_t parent = getpid();
  kiln__proxy *proxy =
      mmap(NULL, sizeof *proxy, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  sigemptyset(&forwarded);
  for (size_t i = 0; i < KILN__COUNT(FORWARDED); i++) sigaddset(&forwarded, FORWARDED[i]);
  int signals = signalfd(-1, &forwarded, SFD_CLOEXEC);
  if (proxy == MAP_FAILED || signals < 0 || pipe2(ends, O_CLOEXEC) != 0) return NULL;
  proxy->release = ends[1];
  sigprocmask(SIG_BLOCK, &forwarded, &proxy->signal_mask);
  pid_t child = fork();
  if (child == 0) return become_child(proxy, parent);
  close(ends[1]);
  wait_for_child(proxy, signals, ends[0]);
  if (child > 0 && !proxy->lingers) TEMP_FAILURE_RETRY(waitpid(child, NULL, 0));
  if (proxy->has_status) *status = proxy->status;
  return NULL;
}

void kiln__set_status(kiln__proxy *proxy, int status) {
  proxy->status = status;
  proxy->has_status = true;
}

/* A signal to the group may end the command before the parent has read it. */
bool kiln__was_signalled(const kiln__proxy *proxy) {
  sigset_t pending;
  sigpending(&pending);
  for (size_t i = 0; i < KILN__COUNT(FORWARDED); i++)
    if (sigismember(&pending, FORWARDED[i]) && !is_ignored(FORWARDED[i])) return true;
  return proxy->is_signalled;
}

void kiln__release_proxy(kiln__proxy *proxy) {
  prctl(PR_SET_PDEATHSIG, 0);
  proxy->lingers = true;
  close(proxy->release);
}
