/* Dispatches on the action that syscalls.c gives each system call. */
#include "tracer/stops.h"

#include "tracer/descriptors.h"
#include "tracer/faults.h"
#include "tracer/paths.h"
#include "tracer/registers.h"
#include "tracer/sockets.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <unistd.h>

enum { X32_CALLS = 0x40000000 }; /* The calls of the x32 ABI are numbered from here. */

static void report_changed_view(const kiln__stop *at) {
  kiln__mark_uncacheable(at->recorder, "a step", "changed its view of the file system");
}

/* In a namespace of its own, a step has other permissions or other mounts than the recorder
 * sees. */
static void note_namespaces(const kiln__stop *at, uint64_t flags) {
  if (flags & (CLONE_NEWUSER | CLONE_NEWNS)) report_changed_view(at);
}

/* A child made with CLONE_UNTRACED has no tracer, so every call that the filter stops fails in
 * it. */
static void note_clone(const kiln__stop *at, const kiln__call_row *row) {
  uint64_t flags = row->action == KILN__FORKS ? 0 : at->thread->args[0];
  if (row->action == KILN__CLONES_BY_STRUCTURE) kiln__peek_at(at, flags, &flags, sizeof flags);
  note_namespaces(at, flags);
  at->outcome->resists_tracing |= (flags & CLONE_UNTRACED) != 0;
  at->thread->wants_result = true;
  at->thread->uses_affinity = true;
}

/* Checks the user or group ids in arguments 0 to `last`. An id of -1 means "unchanged". */
static void note_identity(const kiln__stop *at, int last, uint32_t own) {
  for (int i = 0; i <= last; i++) {
    uint32_t id = (uint32_t)at->thread->args[i];
    if (id != own && id != UINT32_MAX)
      kiln__mark_uncacheable(at->recorder, "a step", "changed its user or group");
  }
}

static void note_socket_call(const kiln__stop *at, const kiln__call_row *row) {
  const uint64_t *args = at->thread->args;
  switch (row->action) {
  case KILN__ADDRESSES:
    kiln__note_address(at, args[row->argument], args[row->argument + 1]);
    break;
  case KILN__SENDS_MESSAGE:
  case KILN__SENDS_MESSAGES:
    kiln__note_messages(at, args[1], row->action == KILN__SENDS_MESSAGE ? 1 : args[2]);
    break;
  case KILN__BINDS:
    kiln__note_bind(at, (int)args[0], args[1], args[2]);
    break;
  default:
    kiln__note_receive(at, (int)args[0]);
  }
}

static void note_row(const kiln__stop *at, const kiln__call_row *row) {
  kiln__thread *thread = at->thread;
  const uint64_t *args = thread->args;
  switch (row->action) {
  case KILN__ADDRESSES:
  case KILN__SENDS_MESSAGE:
  case KILN__SENDS_MESSAGES:
  case KILN__BINDS:
  case KILN__RECEIVES:
    note_socket_call(at, row);
    break;
  case KILN__CHANGES_VIEW:
    report_changed_view(at);
    break;
  case KILN__SHARES_BY_KEY:
    kiln__mark_uncacheable(at->recorder, "a step",
                           "used System V or POSIX messages, semaphores or memory");
    break;
  case KILN__UNSHARES:
    note_namespaces(at, args[0]);
    break;
  case KILN__FORKS:
  case KILN__CLONES:
  case KILN__CLONES_BY_STRUCTURE:
    note_clone(at, row);
    break;
  case KILN__SETS_USER:
  case KILN__SETS_GROUP:
    note_identity(at, row->argument, row->action == KILN__SETS_USER ? geteuid() : getegid());
    break;
  case KILN__FILTERS:
    kiln__mark_uncacheable(at->recorder, "a step",
                           "had its calls answered by a process of its own");
    break;
  case KILN__TRACES:
    at->outcome->resists_tracing = true;
    break;
  case KILN__ALLOCATES:
  case KILN__LOCKS:
  case KILN__SETS_LIMIT:
    thread->wants_result = true;
    thread->sets_limit = row->action == KILN__SETS_LIMIT;
    break;
  case KILN__USES_AFFINITY:
    thread->uses_affinity = true;
    thread->uses_others_affinity = (pid_t)args[0] && (pid_t)args[0] != thread->pid;
    break;
  case KILN__SIGNALS:
    at->outcome->has_sent_kill |= (int)args[row->argument] == SIGKILL;
    break;
  case KILN__RETURNS_FROM_HANDLER:
    thread->fault = 0;
    break;
  case KILN__FAILS:
    kiln__check_failure(at);
    break;
  default:
    kiln__note_path_call(at, row);
  }
}

static void note_stopping_call(const kiln__stop *at) {
  kiln__path complaint;
  bool is_known = kiln__note_descriptor_call(at);
  for (size_t i = 0; i < KILN__STOPPING_COUNT; i++) {
    if ((uint64_t)KILN__STOPPING_CALLS[i].number != at->thread->number) continue;
    is_known = true;
    note_row(at, &KILN__STOPPING_CALLS[i]);
  }
  if (is_known) return;
  kiln__format(complaint, "made system call %ju, whose inputs cannot be seen",
               (uintmax_t)at->thread->number);
  kiln__mark_uncacheable(at->recorder, "a step", complaint);
}

static void begin_call(kiln__thread *thread, uint64_t number, const uint64_t args[6]) {
  *thread = (kiln__thread){.pid = thread->pid,
                           .stage = thread->stage,
                           .number = number,
                           .loader_site = thread->loader_site,
                           .fault = thread->fault};
  memcpy(thread->args, args, sizeof thread->args);
}

/* Checks a call's result, and then forgets the call. */
static void end_call(const kiln__stop *at, int64_t value, bool has_failed) {
  kiln__confirm_path(at, !has_failed);
  kiln__check_result(at, (uint64_t)value, has_failed ? (int)-value : 0);
  begin_call(at->thread, UINT64_MAX, (uint64_t[6]){0});
}

bool kiln__note_call(kiln__stop *at, bool is_filtered) {
  struct __ptrace_syscall_info info = {0};
  if (!kiln__read_call(at->thread, is_filtered, &info)) return errno == ESRCH;
  at->site = info.instruction_pointer;
  if (info.arch != KILN__NATIVE_ARCH || (is_filtered && info.seccomp.nr >= X32_CALLS)) {
    kiln__mark_uncacheable(at->recorder, "a program", "is for another architecture");
  } else if (info.op == PTRACE_SYSCALL_INFO_SECCOMP) {
    begin_call(at->thread, info.seccomp.nr, info.seccomp.args);
    note_stopping_call(at);
  } else if (info.op == PTRACE_SYSCALL_INFO_ENTRY) {
    begin_call(at->thread, info.entry.nr, info.entry.args);
    kiln__note_descriptor_call(at);
  } else if (info.op == PTRACE_SYSCALL_INFO_EXIT) {
    end_call(at, info.exit.rval, info.exit.is_error);
  }
  return true;
}
