#include "watch/watch.h"

#include "watch/calls.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static const long OPTIONS = PTRACE_O_TRACESECCOMP | PTRACE_O_TRACEEXEC | PTRACE_O_TRACEFORK |
                            PTRACE_O_TRACEVFORK | PTRACE_O_TRACECLONE | PTRACE_O_EXITKILL;

typedef struct {
  kiln__recorder *recorder;
  kiln__progress *progress;
  pid_t pid;
  bool saw_call;
  kiln__ending ending;
} session;

/* Waits on `channel` until the tracer is attached, and sends errno back on it if exec fails. */
static void become(const kiln__command *command, int channel) {
  sigset_t none;
  char go;
  sigemptyset(&none);
  pthread_sigmask(SIG_SETMASK, &none, NULL);
  signal(SIGPIPE, SIG_DFL);
  signal(SIGXFSZ, SIG_DFL);
  if (chdir(command->folder) == 0 && dup2(command->output, STDOUT_FILENO) >= 0 &&
      dup2(command->errors, STDERR_FILENO) >= 0 && read(channel, &go, 1) == 1) {
    if (command->recorder) kiln__install_filter();
    environ = command->env;
    execvp(command->argv[0], command->argv);
  }
  int error = errno;
  (void)!write(channel, &error, sizeof error);
  _exit(127);
}

static void give_up_watching(session *run) {
  run->ending.unwatchable = true;
  kill(run->pid, SIGKILL);
}

static bool stops_the_group(int signal) {
  return signal == SIGSTOP || signal == SIGTSTP || signal == SIGTTIN || signal == SIGTTOU;
}

static void resume(session *run, pid_t pid, int status) {
  int event = status >> 16;
  if (event == PTRACE_EVENT_STOP && stops_the_group(WSTOPSIG(status))) {
    run->progress->stopped = pid;
    ptrace(PTRACE_LISTEN, pid, 0, 0);
    return;
  }
  if (event == PTRACE_EVENT_SECCOMP) {
    run->saw_call = true;
    if (!kiln__note_call(run->recorder, pid)) give_up_watching(run);
  } else if (event == PTRACE_EVENT_EXEC) {
    /* With the filter refused, or another listener ahead of it, the first execve goes unseen. */
    if (!run->saw_call) give_up_watching(run);
    kiln__note_image(run->recorder, pid);
  }
  ptrace(PTRACE_CONT, pid, 0, event ? 0L : (long)WSTOPSIG(status));
}

static void note_exit(session *run, int status, const struct rusage *usage) {
  uint64_t memory = (uint64_t)usage->ru_maxrss << 10;
  if (memory > run->ending.memory) run->ending.memory = memory;
  if (WIFSIGNALED(status) && WTERMSIG(status) != SIGPIPE && run->ending.signal != SIGKILL)
    run->ending.signal = WTERMSIG(status);
}

static void follow(session *run) {
  for (;;) {
    struct rusage usage;
    int status;
    pid_t pid = TEMP_FAILURE_RETRY(wait4(-1, &status, __WALL | WUNTRACED | WCONTINUED, &usage));
    if (pid == run->progress->stopped) run->progress->stopped = 0;
    if (pid > 0 && WIFCONTINUED(status)) continue;
    if (pid > 0 && WIFSTOPPED(status)) {
      if (run->recorder)
        resume(run, pid, status);
      else
        run->progress->stopped = pid;
      continue;
    }
    run->ending.status = pid < 0 ? W_EXITCODE(0, SIGKILL) : status;
    if (pid > 0) note_exit(run, status, &usage);
    if (pid == run->pid || pid < 0) return;
  }
}

static bool kill_children(void) {
  kiln__buffer children = {0};
  bool listed = kiln__read_file("/proc/thread-self/children", &children);
  kiln__append(&children, "", 1);
  char *rest = children.failed ? "" : children.at;
  for (long pid; (pid = strtol(rest, &rest, 10)) > 0;) kill((pid_t)pid, SIGKILL);
  kiln__buffer_free(&children);
  return listed;
}

/* As a subreaper this process inherits each orphan, so the tree falls a generation at a time. */
static void end_stragglers(void) {
  for (pid_t pid; (pid = waitpid(-1, NULL, __WALL | WNOHANG)) >= 0;)
    if (pid == 0 && (!kill_children() || waitpid(-1, NULL, __WALL) < 0)) return;
}

static void supervise(session *run, int channel) {
  run->progress->pid = run->pid;
  if (run->progress->interrupted) kill(run->pid, SIGKILL);
  if (run->recorder && ptrace(PTRACE_SEIZE, run->pid, 0, OPTIONS) != 0) give_up_watching(run);
  send(channel, "", 1, MSG_NOSIGNAL);
  follow(run);
  run->progress->pid = run->progress->stopped = 0;
  end_stragglers();
  recv(channel, &run->ending.error, sizeof run->ending.error, MSG_DONTWAIT);
}

kiln__ending kiln__run(const kiln__command *command, kiln__progress *progress) {
  session run = {.recorder = command->recorder, .progress = progress};
  int channel[2];
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, channel) != 0)
    return (kiln__ending){.error = errno};
  run.pid = fork();
  if (run.pid == 0) {
    close(channel[0]);
    become(command, channel[1]);
  }
  if (run.pid < 0) run.ending.error = errno;
  close(channel[1]);
  if (run.pid > 0) supervise(&run, channel[0]);
  close(channel[0]);
  return run.ending;
}
