/* The ptrace event loop: it starts the command, attaches to it, and dispatches each stop. */
#include "tracer/tracer.h"

#include "base/clock.h"
#include "base/gvisor.h"
#include "base/procfs.h"
#include "deps/programs.h"
#include "tracer/descendants.h"
#include "tracer/faults.h"
#include "tracer/paths.h"
#include "tracer/stops.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static const long OPTIONS = PTRACE_O_TRACESECCOMP | PTRACE_O_TRACEEXEC | PTRACE_O_TRACEFORK |
                            PTRACE_O_TRACEVFORK | PTRACE_O_TRACECLONE | PTRACE_O_EXITKILL |
                            PTRACE_O_TRACESYSGOOD;

/* PTRACE_O_TRACESYSGOOD marks a system call stop with this signal number. */
enum { CALL_STOP = SIGTRAP | 0x80 };

/* This is how long the tracer polls for the next stop before it sleeps. */
enum { POLL_NANOSECONDS = 300000 };

static void give_up_tracing(kiln__process *process) {
  process->outcome.untraceable = true;
  kill(process->pid, SIGKILL);
}

/* The tracer needs /proc too, to resolve the tracee's relative paths. */
static bool attach(pid_t pid) {
  return kiln__has_procfs() && ptrace(PTRACE_SEIZE, pid, 0, OPTIONS) == 0;
}

void kiln__start(kiln__process *process, const kiln__command *command) {
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  *process = (kiln__process){.traced = command->traced};
  process->pid = kiln__make_child(command, &process->channel, &process->stack);
  if (process->pid < 0)
    process->outcome.error = errno;
  else if (command->traced && !attach(process->pid))
    give_up_tracing(process);
  else
    send(process->channel, "", 1, MSG_NOSIGNAL);
}

/* Returns the PTRACE_EVENT_ code in a wait status, or 0. */
static int event_of(int status) {
  return status >> 16;
}

static bool stops_the_group(int signal) {
  return signal == SIGSTOP || signal == SIGTSTP || signal == SIGTTIN || signal == SIGTTOU;
}

static bool creates_task(int event) {
  return event == PTRACE_EVENT_FORK || event == PTRACE_EVENT_VFORK || event == PTRACE_EVENT_CLONE;
}

static kiln__thread *find_thread(const kiln__process *process, pid_t pid) {
  kiln__thread *threads = (kiln__thread *)process->threads.at;
  for (size_t i = 0; i < process->threads.size / sizeof *threads; i++)
    if (threads[i].pid == pid) return &threads[i];
  return NULL;
}

/* Returns a thread's record, adding it if it is new. The tracer cannot go on without the record, so
 * it exits when memory runs out, which also kills the tracees. */
static kiln__thread *thread_of(kiln__process *process, pid_t pid) {
  kiln__thread *known = find_thread(process, pid);
  if (known) return known;
  kiln__append(&process->threads, &(kiln__thread){.pid = pid}, sizeof *known);
  if (process->threads.failed) exit(EXIT_FAILURE);
  return find_thread(process, pid);
}

static void note_event(kiln__process *process, kiln__stop *at, int event) {
  if (event == PTRACE_EVENT_SECCOMP) {
    process->saw_call = true;
    if (!kiln__note_call(at, true)) give_up_tracing(process);
  } else if (event == PTRACE_EVENT_EXEC) {
    /* If the first execve caused no stop, the filter was refused or another seccomp listener takes
     * the calls first. */
    if (!process->saw_call) give_up_tracing(process);
    kiln__confirm_path(at, true);
    kiln__note_image(at);
    *at->thread = (kiln__thread){.pid = at->thread->pid};
  } else if (creates_task(event)) {
    unsigned long child = 0;
    ptrace(PTRACE_GETEVENTMSG, at->thread->pid, 0, &child);
    process->born = (pid_t)child;
    at->thread->wants_result = false;
  }
}

/* Handles a ptrace stop and lets the thread go on. PTRACE_SYSCALL stops it again when its call
 * returns. */
static void resume(kiln__process *process, kiln__stop *at, int status) {
  int event = event_of(status);
  int signal = event || WSTOPSIG(status) == CALL_STOP ? 0 : WSTOPSIG(status);
  kiln__check_resources(at);
  if (event)
    note_event(process, at, event);
  else if (signal)
    kiln__check_signal(at, signal);
  else
    kiln__note_call(at, false);
  if (process->affinity) kiln__affinity_note_stop(process->affinity, at->thread);
  bool sees_result = at->thread->wants_result || at->outcome->sees_all_results;
  if (!sees_result) at->thread->stage = KILN__BETWEEN_CALLS;
  ptrace(sees_result ? PTRACE_SYSCALL : PTRACE_CONT, at->thread->pid, 0, (long)signal);
}

/* A stop is either for the tracer, or a suspension by a signal such as SIGSTOP. A suspended process
 * stays so, and is reported in process->stopped. */
static void note_stop(kiln__process *process, pid_t pid, kiln__stop at, int status) {
  bool is_suspended = event_of(status) == PTRACE_EVENT_STOP && stops_the_group(WSTOPSIG(status));
  if (process->traced && !is_suspended) {
    at.thread = thread_of(process, pid);
    resume(process, &at, status);
    return;
  }
  process->stopped = pid;
  if (process->traced) ptrace(PTRACE_LISTEN, pid, 0, 0);
}

static void note_exit(kiln__process *process, pid_t pid, kiln__outcome *outcome, int status) {
  kiln__thread *thread = find_thread(process, pid);
  kiln__check_exit(outcome, thread, status);
  if (process->affinity) kiln__affinity_restore(process->affinity);
  if (!thread) return;
  process->threads.size -= sizeof *thread;
  memmove(thread, process->threads.at + process->threads.size, sizeof *thread);
}

/* Works like kiln__follow_one. Unless it `waits`, it returns false if there is no event yet. */
static bool follow(kiln__process *process, pid_t pid, kiln__stop at, bool waits) {
  struct rusage usage = {0};
  int status = W_EXITCODE(0, SIGKILL); /* This status remains if there is no child to wait for. */
  /* A tracer that asked for WCONTINUED would take that notification away from the real parent. */
  int options = __WALL | WUNTRACED | (process->traced ? 0 : WCONTINUED);
  pid = TEMP_FAILURE_RETRY(wait4(pid, &status, options | (waits ? 0 : WNOHANG), &usage));
  if (pid == 0) return false;
  process->born = 0;
  process->idle_since = 0;
  if (pid == process->stopped) process->stopped = 0;
  if (WIFSTOPPED(status)) note_stop(process, pid, at, status);
  if (WIFSTOPPED(status) || WIFCONTINUED(status)) return true;
  uint64_t memory = (uint64_t)usage.ru_maxrss << 10; /* ru_maxrss is in KiB. */
  if (memory > at.outcome->memory) at.outcome->memory = memory;
  note_exit(process, pid, at.outcome, status);
  if (pid != process->pid && pid > 0) return true;
  kiln__check_scratch(&at);
  process->outcome.status = status;
  process->has_ended = true;
  return true;
}

void kiln__follow_one(kiln__process *process, pid_t pid, kiln__recorder *recorder,
                      kiln__outcome *outcome) {
  follow(process, pid, (kiln__stop){.recorder = recorder, .outcome = outcome}, true);
}

/* Waits for an event as waitpid does. A tracee that has stopped is killed, as it may be new. */
static pid_t reap_or_kill(int options) {
  int status = 0;
  pid_t pid = waitpid(-1, &status, __WALL | options);
  if (pid > 0 && WIFSTOPPED(status)) kill(pid, SIGKILL);
  return pid;
}

/* This process is a subreaper and inherits each orphan, so the process tree is killed one
 * generation at a time. Older releases of gVisor have no subreapers, and there an orphan is known
 * only as a tracee. A thread that calls exec vanishes without an event, so its id may be reused. */
static void kill_remaining(const kiln__process *process) {
  const kiln__thread *threads = (const kiln__thread *)process->threads.at;
  for (size_t i = 0; i < process->threads.size / sizeof *threads; i++)
    if (kiln__can_wait_for(threads[i].pid)) kill(threads[i].pid, SIGKILL);
  for (;;) {
    pid_t pid = reap_or_kill(WNOHANG);
    if (pid < 0) return;
    if (pid > 0) continue;
    if (!kiln__kill_children() || reap_or_kill(0) < 0) return;
  }
}

kiln__outcome kiln__finish(kiln__process *process) {
  kill_remaining(process);
  kiln__buffer_free(&process->threads);
  free(process->stack);
  process->stack = NULL;
  if (process->pid == 0) return process->outcome;
  recv(process->channel, &process->outcome.error, sizeof process->outcome.error, MSG_DONTWAIT);
  close(process->channel);
  return process->outcome;
}

/* Searches PATH as execvp would, and records the misses. The child would have to stop for the
 * tracer in each folder. Returns NULL if the search is left to the child. */
static const char *find_program(const kiln__command *command, kiln__recorder *recorder,
                                kiln__path path) {
  kiln__path folder;
  const char *name = command->argv[0];
  const char *search_path = kiln__search_path_of(command);
  if (!name || !name[0] || strchr(name, '/')) return NULL;
  while (kiln__next_folder(&search_path, folder) && folder[0] == '/') {
    kiln__join(path, folder, name);
    kiln__note(recorder, getpid(), path, KILN__PROBES);
    if (access(path, F_OK) == 0) return path;
    if (errno != ENOENT) return NULL;
  }
  return NULL;
}

/* Stops come in bursts, and in a virtual machine it can take longer to wake an idle core than to
 * handle a stop. So the tracer polls briefly, and yields to anything else that could run. Under
 * gVisor, the calls that poll cost more than they save. */
static bool can_poll(const kiln__process *process) {
  return process->traced && !kiln__is_gvisor();
}

bool kiln__burst_goes_on(kiln__process *process) {
  if (!can_poll(process)) return false;
  int64_t now = kiln__clock(CLOCK_MONOTONIC);
  if (!process->idle_since) process->idle_since = now;
  if (now - process->idle_since >= POLL_NANOSECONDS) {
    kiln__affinity_restore(process->affinity);
    return false;
  }
  sched_yield();
  return true;
}

/* Such a command will be run again without tracing, so the less it has done the better. */
static bool must_start_again(const kiln__process *process, const kiln__command *command) {
  return process->outcome.resists_tracing && command->inherited && !command->inherited->is_used;
}

void kiln__follow_command(kiln__process *process, const kiln__command *command,
                          kiln__recorder *recorder, kiln__progress *progress) {
  kiln__affinity affinity = {0};
  kiln__path program;
  kiln__command located = *command;
  if (command->traced) located.program = find_program(command, recorder, program);
  located.shares_memory = true;
  kiln__start(process, &located);
  process->affinity = &affinity;
  kiln__stop at = {.recorder = recorder, .outcome = &process->outcome};
  if (process->pid > 0) progress->pid = process->pid;
  if (process->pid > 0 && progress->interrupted) kill(process->pid, SIGKILL);
  while (process->pid > 0 && !process->has_ended) {
    for (bool waits = !can_poll(process); !follow(process, -1, at, waits);)
      waits = !kiln__burst_goes_on(process);
    progress->stopped = process->stopped;
    if (!process->has_ended && must_start_again(process, command)) give_up_tracing(process);
  }
  process->affinity = NULL;
  progress->stopped = 0;
  progress->pid = 0;
}

bool kiln__follow_descendants(kiln__process *process, kiln__recorder *recorder, bool waits) {
  int options = WEXITED | WSTOPPED | WNOWAIT | __WALL | (waits ? 0 : WNOHANG);
  for (;;) {
    siginfo_t event = {0};
    if (TEMP_FAILURE_RETRY(waitid(P_ALL, 0, &event, options)) != 0) return false;
    if (!event.si_pid) return true;
    kiln__follow_one(process, event.si_pid, recorder, &process->outcome);
    if (!waits && event.si_code == CLD_TRAPPED) return true;
  }
}

kiln__outcome kiln__run(const kiln__command *command, kiln__recorder *recorder,
                        kiln__progress *progress) {
  kiln__process process;
  kiln__follow_command(&process, command, recorder, progress);
  return kiln__finish(&process);
}
