/* Compiles the tables of syscalls.c to classic BPF. */
#include "tracer/filter.h"

#include "tracer/syscalls.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The filter knows call numbers below NUMBERS, and has a bit for each. */
enum { NUMBERS = 512, WORD_SHIFT = 5, WORD_BITS = 1 << WORD_SHIFT, WORDS = NUMBERS / WORD_BITS };
enum { CODE_MAX = 512 };

typedef struct {
  struct sock_filter code[CODE_MAX];
  unsigned short size;
} program;

static void put(program *out, struct sock_filter instruction) {
  out->code[out->size++] = instruction;
}

static void operate(program *out, uint16_t code, uint32_t operand) {
  put(out, (struct sock_filter)BPF_STMT(code, operand));
}

static void load(program *out, size_t offset) {
  operate(out, BPF_LD | BPF_W | BPF_ABS, (uint32_t)offset);
}

/* `if_so` and `if_not` are how many instructions to skip. */
static void jump(program *out, uint16_t test, uint32_t value, uint8_t if_so, uint8_t if_not) {
  put(out, (struct sock_filter)BPF_JUMP(BPF_JMP | test | BPF_K, value, if_so, if_not));
}

static void decide(program *out, uint32_t action) {
  operate(out, BPF_RET | BPF_K, action);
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

/* Lets a call pass if the low half of an argument has this value. The accumulator must hold the
 * call's number, and holds it again afterwards. */
static void put_exception(program *out, uint32_t number, size_t argument, uint32_t value) {
  jump(out, BPF_JEQ, number, 0, 4);
  load(out, offsetof(struct seccomp_data, args) + argument * sizeof(uint64_t));
  jump(out, BPF_JEQ, value, 0, 1);
  decide(out, SECCOMP_RET_ALLOW);
  load(out, offsetof(struct seccomp_data, nr));
}

/* Stops a call if its descriptor is standard input, or in the range of the other inherited ones.
 * The accumulator must hold the call's number, and holds it again afterwards. */
static void put_descriptor(program *out, const kiln__descriptor_row *row,
                           const kiln__inherited *inherited) {
  jump(out, BPF_JEQ, (uint32_t)row->number, 0, 6);
  load(out, offsetof(struct seccomp_data, args) + (size_t)row->argument * sizeof(uint64_t));
  jump(out, BPF_JEQ, STDIN_FILENO, 2, 0);
  jump(out, BPF_JGE, (uint32_t)inherited->lowest, 0, 2);
  jump(out, BPF_JGT, (uint32_t)inherited->highest, 1, 0);
  decide(out, SECCOMP_RET_TRACE);
  load(out, offsetof(struct seccomp_data, nr));
}

/* Stores in memory the bit that stands for the call within its word. gVisor swaps the two
 * instructions that copy one register to the other, so values go through memory. */
static void put_bit_of_call(program *out) {
  load(out, offsetof(struct seccomp_data, nr));
  operate(out, BPF_ALU | BPF_AND | BPF_K, WORD_BITS - 1);
  operate(out, BPF_ST, 0);
  operate(out, BPF_LDX | BPF_MEM, 0);
  operate(out, BPF_LD | BPF_IMM, 1);
  operate(out, BPF_ALU | BPF_LSH | BPF_X, 0);
  operate(out, BPF_ST, 0);
}

/* Looks the call up in a bitmap of those that pass. The accumulator must hold the call's number.
 *
 * A chain of comparisons would take ten times as long to install. The kernel runs such a filter on
 * every call number, to remember which always pass, but it gives up at the first arithmetic. */
static void put_passing(program *out) {
  enum { PER_WORD = 3 };
  uint32_t words[WORDS] = {0};
  for (size_t i = 0; i < KILN__PASSING_COUNT; i++) {
    int number = KILN__PASSING_CALLS[i];
    words[number / WORD_BITS] |= 1U << (number % WORD_BITS);
  }
  operate(out, BPF_ALU | BPF_RSH | BPF_K, WORD_SHIFT);
  for (uint32_t i = 0; i < WORDS; i++) {
    uint8_t to_end = (uint8_t)((WORDS - 1 - i) * PER_WORD);
    jump(out, BPF_JEQ, i, 0, PER_WORD - 1);
    operate(out, BPF_LD | BPF_MEM, 0);
    jump(out, BPF_JSET, words[i], to_end + 1, to_end);
  }
  decide(out, SECCOMP_RET_TRACE);
  decide(out, SECCOMP_RET_ALLOW);
}

static void compose(program *out, const kiln__inherited *inherited) {
  load(out, offsetof(struct seccomp_data, arch));
  jump(out, BPF_JEQ, KILN__NATIVE_ARCH, 1, 0);
  decide(out, SECCOMP_RET_TRACE);
  put_bit_of_call(out);
  load(out, offsetof(struct seccomp_data, nr));
  /* Files opened through io_uring would go unseen. Programs fall back when it is absent. */
  jump(out, BPF_JEQ, SYS_io_uring_setup, 0, 1);
  decide(out, SECCOMP_RET_ERRNO | ENOSYS);
  /* F_SETFL has the bit of the commands that lock, and Go uses it twice on each file it opens. */
  put_exception(out, SYS_fcntl, 1, F_SETFL);
  for (size_t i = 0; inherited && i < KILN__DESCRIPTOR_COUNT; i++)
    put_descriptor(out, &KILN__DESCRIPTOR_CALLS[i], inherited);
  for (size_t i = 0; i < KILN__STOPPING_COUNT; i++)
    if (KILN__STOPPING_CALLS[i].bits) put_conditional(out, &KILN__STOPPING_CALLS[i]);
  put_passing(out);
}

void kiln__install_filter(const kiln__inherited *inherited) {
  program filter = {0};
  compose(&filter, inherited);
  struct sock_fprog whole = {filter.size, filter.code};
  prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  /* Without SPEC_ALLOW, older kernels slow a filtered process with Spectre mitigations. */
  if (syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_SPEC_ALLOW, &whole) != 0)
    syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &whole);
}
