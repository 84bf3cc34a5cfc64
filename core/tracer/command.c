/* Starts a command's process. This file runs in both the parent and the child, and the child calls
 * nothing that allocates or locks. */
#include "tracer/command.h"

#include "base/files.h"
#include "tracer/filter.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

enum { STACK_BYTES = 64 << 10, STACK_ALIGNMENT = 16, EXEC_FAILURE = 127 };

/* This lies at the bottom of the child's stack, so that it lasts as long. */
typedef struct {
  const kiln__command *command;
  int parents_end, own_end;
} child_start;

const char *kiln__search_path_of(const kiln__command *command) {
  for (char **variable = command->env; *variable; variable++)
    if (kiln__starts(*variable, "PATH=")) return *variable + strlen("PATH=");
  return "";
}

/* Gives the streams the numbers 0, 1, 2 and so on. Every descriptor is first moved above those
 * numbers, so that placing one stream cannot overwrite another. */
static bool place_streams(const kiln__command *command, int *channel) {
  int lifted[KILN__COUNT(command->streams)];
  int count = command->stream_count;
  *channel = fcntl(*channel, F_DUPFD_CLOEXEC, count);
  for (int i = 0; i < count; i++) lifted[i] = fcntl(command->streams[i], F_DUPFD_CLOEXEC, count);
  for (int i = 0; i < count; i++)
    if (dup2(lifted[i], i) < 0) return false;
  return true;
}

static void set_signals(const kiln__command *command) {
  sigset_t none;
  sigemptyset(&none);
  pthread_sigmask(SIG_SETMASK, command->signal_mask ? command->signal_mask : &none, NULL);
  if (command->signal_mask) return;
  signal(SIGPIPE, SIG_DFL);
  signal(SIGXFSZ, SIG_DFL);
}

static int run_child(void *context) {
  const child_start *start = context;
  const kiln__command *command = start->command;
  int channel = start->own_end;
  char go;
  close(start->parents_end);
  set_signals(command);
  bool is_ready = read(channel, &go, 1) == 1;
  if (is_ready) is_ready = chdir(command->folder) == 0;
  if (is_ready) is_ready = place_streams(command, &channel);
  if (is_ready) {
    if (command->traced) kiln__install_filter(command->inherited);
    if (command->program) execvpe(command->program, command->argv, command->env);
    execvpe(command->argv[0], command->argv, command->env);
  }
  int error = errno;
  (void)!write(channel, &error, sizeof error);
  return EXEC_FAILURE;
}

/* execvpe copies the arguments' addresses to the stack if it has to start a shell. */
static size_t stack_size(const kiln__command *command) {
  size_t size = STACK_BYTES;
  for (char **argument = command->argv; *argument; argument++) size += STACK_ALIGNMENT;
  return size;
}

static pid_t clone_child(child_start *start, size_t size) {
  char *top = (char *)start + size;
  pid_t pid = -1;
  if (start->command->shares_memory) pid = clone(run_child, top, CLONE_VM | SIGCHLD, start);
  /* Emulators such as QEMU share memory only among threads. */
  return pid < 0 ? clone(run_child, top, SIGCHLD, start) : pid;
}

pid_t kiln__make_child(const kiln__command *command, int *channel, void **stack) {
  int ends[2];
  size_t size = stack_size(command);
  child_start *start = malloc(size);
  *stack = start;
  *channel = -1;
  /* execvpe searches the PATH of its caller, and not that of the new program. */
  if (!start || setenv("PATH", kiln__search_path_of(command), true) != 0) return -1;
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) return -1;
  *start = (child_start){.command = command, .parents_end = ends[0], .own_end = ends[1]};
  *channel = ends[0];
  pid_t pid = clone_child(start, size);
  int error = errno;
  close(ends[1]);
  errno = error;
  return pid;
}
