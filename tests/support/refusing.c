/* refusing ERROR CALL[,CALL...] COMMAND...
 *
 * Runs a command under a seccomp filter that fails some system calls with EPERM or ENOSYS, as a
 * container's profile does. */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define CALL(name)                                                                                 \
  { #name, SYS_##name }

static const struct {
  const char *name;
  unsigned number;
} CALLS[] = {CALL(ptrace),
             CALL(seccomp),
             CALL(process_vm_readv),
             CALL(process_vm_writev),
             CALL(pidfd_open),
             CALL(pidfd_send_signal),
             CALL(pidfd_getfd),
             CALL(clone3),
             CALL(unshare),
             CALL(setns),
             CALL(personality),
             CALL(kcmp),
             CALL(io_uring_setup),
             CALL(io_uring_enter),
             CALL(io_uring_register),
             CALL(mount),
             CALL(bpf),
             CALL(perf_event_open),
             CALL(userfaultfd),
             CALL(fanotify_init),
             CALL(name_to_handle_at),
             CALL(open_by_handle_at),
             CALL(keyctl),
             CALL(get_mempolicy),
             CALL(set_mempolicy),
             CALL(mbind),
             CALL(move_pages),
             CALL(statx),
             CALL(close_range),
             CALL(faccessat2),
             CALL(openat2),
             CALL(rseq),
             CALL(membarrier),
             CALL(copy_file_range),
             CALL(sched_setaffinity),
             CALL(memfd_create)};

enum { COUNT = sizeof CALLS / sizeof *CALLS };

int main(int argc, char **argv) {
  if (argc < 4) return 2;
  unsigned error = strcmp(argv[1], "EPERM") == 0 ? EPERM : ENOSYS;
  struct sock_filter code[2 * COUNT + 2] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr))};
  unsigned short size = 1;
  for (char *name = strtok(argv[2], ","); name; name = strtok(NULL, ",")) {
    size_t i = 0;
    while (i < COUNT && strcmp(CALLS[i].name, name) != 0) i++;
    if (i == COUNT || size > 2 * COUNT) return fprintf(stderr, "cannot refuse %s\n", name), 2;
    code[size++] = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, CALLS[i].number, 0, 1);
    code[size++] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error);
  }
  code[size++] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
  if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
      prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){size, code}) == 0)
    execvp(argv[3], argv + 3);
  perror(argv[3]);
  return 2;
}
