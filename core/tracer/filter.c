/* Compiles the tables of syscalls.c to classic BPF. */
#include "tracer/filter.h"

#include "tracer/syscalls.h"

#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The filter knows call numbers below NUMBERS. Each takes at most two instructions, and the third
 * share is for the few calls that are tested by their arguments. */
enum { NUMBERS = 512, CODE_MAX = 3 * NUMBERS };

typedef struct {
  struct sock_filter code[CODE_MAX];
  unsigned short size;
} program;

static void put(program *out, struct sock_filter instruction) {
  out->code[out->size++] = instruction;
}

static void load(program *out, size_t offset) {
  put(out, (struct sock_filter)BPF_STMT(BPF_LD | BPF_W | BPF_ABS, (uint32_t)offset));
}

/* `if_so` and `if_not` are how many instructions to skip. */
static void jump(program *out, uint16_t test, uint32_t value, uint8_t if_so, uint8_t if_not) {
  put(out, (struct sock_filter)BPF_JUMP(BPF_JMP | test | BPF_K, value, if_so, if_not));
}

static void decide(program *out, uint32_t action) {
  put(out, (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, action));
}

/* Stops a call only if its argument has one of row->bits set. BPF tests a 64-bit argument in
 * halves, and both x86-64 and AArch64 store the low half first. */
static void put_conditional(program *out, const kiln__call_row *row) {
  size_t argument = offsetof(struct seccomp_data, args) + (size_t)row->argument * sizeof(uint64_t);
  /* Any other call skips the six instructions that follow this one. */
  jump(out, BPF_JEQ, (uint32_t)row->number, 0, 6);
  load(out, argument);
  jump(out, BPF_JSET, (uint32_t)row->bits, 3, 0);
  load(out, argument + sizeof(uint32_t));
  jump(out, BPF_JSET, (uint32_t)(row->bits >> 32), 1, 0);
  decide(out, SECCOMP_RET_ALLOW);
  decide(out, SECCOMP_RET_TRACE);
}

/* Emits one test for each run of call numbers that are treated alike, in ascending order. A number
 * above the last run falls through to whatever follows. A short filter is quick to install. */
static void put_passing(program *out) {
  bool passes[NUMBERS] = {0};
  for (size_t i = 0; i < KILN__PASSING_COUNT; i++) passes[KILN__PASSING_CALLS[i]] = true;
  for (uint32_t end = 1; end < NUMBERS; end++) {
    if (passes[end] == passes[end - 1]) continue;
    jump(out, BPF_JGE, end, 1, 0);
    decide(out, passes[end - 1] ? SECCOMP_RET_ALLOW : SECCOMP_RET_TRACE);
  }
}

static void compose(program *out) {
  load(out, offsetof(struct seccomp_data, arch));
  jump(out, BPF_JEQ, KILN__NATIVE_ARCH, 1, 0);
  decide(out, SECCOMP_RET_TRACE);
  load(out, offsetof(struct seccomp_data, nr));
  /* Files opened through io_uring would go unseen. Programs fall back when it is absent. */
  jump(out, BPF_JEQ, SYS_io_uring_setup, 0, 1);
  decide(out, SECCOMP_RET_ERRNO | ENOSYS);
  for (size_t i = 0; i < KILN__STOPPING_COUNT; i++)
    if (KILN__STOPPING_CALLS[i].bits) put_conditional(out, &KILN__STOPPING_CALLS[i]);
  put_passing(out);
  decide(out, SECCOMP_RET_TRACE);
}

void kiln__install_filter(void) {
  program filter = {0};
  compose(&filter);
  struct sock_fprog whole = {filter.size, filter.code};
  prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  /* Without SPEC_ALLOW, older kernels slow a filtered process with Spectre mitigations. */
  if (syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_SPEC_ALLOW, &whole) != 0)
    syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &whole);
}
