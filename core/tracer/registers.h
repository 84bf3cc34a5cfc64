/* Finds out at which system call a thread has stopped, and whether the call is starting or has
 * returned. Linux tells that itself. gVisor does not, so there it is worked out from the thread's
 * registers and from the order of its stops. */
#pragma once

#include "tracer/tracee.h"

#include <sys/ptrace.h>

/* Fills `info` as PTRACE_GET_SYSCALL_INFO does. `is_filtered` says whether the stop is the
 * filter's. A stop that tells nothing new gets PTRACE_SYSCALL_INFO_NONE. On failure the reason is
 * in errno. */
bool kiln__read_call(kiln__thread *thread, bool is_filtered, struct __ptrace_syscall_info *info);
