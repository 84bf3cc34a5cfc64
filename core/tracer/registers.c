/* Reads a stopped thread's system call. gVisor stops a thread for the filter first, and then for
 * the call's entry and its exit. Linux stops it for the entry before the filter. */
#include "tracer/registers.h"

#include "base/gvisor.h"
#include "tracer/syscalls.h"

#include <elf.h>
#include <errno.h>
#include <sys/uio.h>
#include <sys/user.h>

#ifdef __x86_64__
enum { ERRNO_MAX = 4095 };

/* gVisor runs only native programs. It may rewrite the instruction that makes a call, so that the
 * same call is later made from elsewhere. The site is therefore given as one in no mapping.
 *
 * The result is ENOSYS until the call has run. It may be afterwards too, so the stage decides. */
static bool read_registers(kiln__thread *thread, bool is_filtered,
                           struct __ptrace_syscall_info *info) {
  struct user_regs_struct now;
  if (ptrace(PTRACE_GETREGSET, thread->pid, NT_PRSTATUS, &(struct iovec){&now, sizeof now}) != 0)
    return false;
  const uint64_t args[] = {now.rdi, now.rsi, now.rdx, now.r10, now.r8, now.r9};
  int64_t result = (int64_t)now.rax;
  info->arch = KILN__NATIVE_ARCH;
  info->instruction_pointer = UINT64_MAX;
  if (is_filtered) {
    info->op = PTRACE_SYSCALL_INFO_SECCOMP;
    info->seccomp.nr = now.orig_rax;
    memcpy(info->seccomp.args, args, sizeof args);
    thread->stage = KILN__FILTERED;
  } else if (thread->stage != KILN__ENTERED && result == -ENOSYS) {
    bool is_new = thread->stage == KILN__BETWEEN_CALLS;
    info->op = is_new ? PTRACE_SYSCALL_INFO_ENTRY : PTRACE_SYSCALL_INFO_NONE;
    info->entry.nr = now.orig_rax;
    memcpy(info->entry.args, args, sizeof args);
    thread->stage = KILN__ENTERED;
  } else {
    info->op = PTRACE_SYSCALL_INFO_EXIT;
    info->exit.rval = result;
    info->exit.is_error = result < 0 && result >= -ERRNO_MAX;
    thread->stage = KILN__BETWEEN_CALLS;
  }
  return true;
}
#endif

/* On AArch64, gVisor overwrites a call's first argument before the tracer can read it. */
bool kiln__read_call(kiln__thread *thread, bool is_filtered, struct __ptrace_syscall_info *info) {
#ifdef __x86_64__
  if (kiln__is_gvisor()) return read_registers(thread, is_filtered, info);
#endif
  (void)is_filtered;
  return ptrace(PTRACE_GET_SYSCALL_INFO, thread->pid, sizeof *info, info) >= 0;
}
