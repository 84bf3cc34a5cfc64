/* The tables of system calls. Those under `#ifdef SYS_open` exist on x86-64 but not on
 * AArch64. */
#include "tracer/syscalls.h"

#include <fcntl.h>
#include <linux/seccomp.h>
#include <sys/file.h>
#include <sys/syscall.h>

/* Calls that the headers of Linux 5.15 lack. Each has the same number on both architectures. */
enum {
  NR_FUTEX_WAITV = 449,
  NR_SET_MEMPOLICY_HOME_NODE = 450,
  NR_CACHESTAT = 451,
  NR_FCHMODAT2 = 452,
  NR_MAP_SHADOW_STACK = 453,
  NR_FUTEX_WAKE = 454,
  NR_FUTEX_WAIT = 455,
  NR_FUTEX_REQUEUE = 456,
  NR_LSM_GET_SELF_ATTR = 459,
  NR_LSM_LIST_MODULES = 461,
  NR_MSEAL = 462,
  NR_SETXATTRAT = 463,
  NR_GETXATTRAT = 464,
  NR_LISTXATTRAT = 465,
  NR_REMOVEXATTRAT = 466,
  NR_OPEN_TREE_ATTR = 467,
  NR_FILE_GETATTR = 468,
  NR_FILE_SETATTR = 469,
  NR_RSEQ_SLICE_YIELD = 471,
};

enum { NONE = KILN__NO_ARGUMENT };

#define ANY UINT64_MAX
/* Matches sizes of 256 MiB or more. With no limit in force, the kernel refuses only an allocation
 * that exceeds the machine's whole memory, so smaller ones need not stop. */
#define HUGE_SIZE (UINT64_MAX << 28)
/* The fcntl commands that try a lock share a bit, which the commonest commands lack. */
#define TRIES_LOCK (F_SETLK & F_OFD_SETLK)

/* The columns are number, action, folder, argument and bits. */
const kiln__call_row KILN__STOPPING_CALLS[] = {
#ifdef SYS_open
    {SYS_readlink, KILN__PROBES, NONE, 0, 0},
    {SYS_access, KILN__TESTS_ACCESS, NONE, 0, 0},
    {SYS_stat, KILN__PROBES, NONE, 0, 0},
    {SYS_lstat, KILN__PROBES, NONE, 0, 0},
    {SYS_open, KILN__OPENS, NONE, 0, 0},
    {SYS_creat, KILN__APPENDS, NONE, 0, 0},
    {SYS_creat, KILN__OVERWRITES, NONE, 0, 0},
    {SYS_getdents, KILN__LISTS, 0, NONE, 0},
    {SYS_mkdir, KILN__CREATES, NONE, 0, 0},
    {SYS_mknod, KILN__CREATES, NONE, 0, 0},
    {SYS_symlink, KILN__CREATES, NONE, 1, 0},
    {SYS_link, KILN__READS, NONE, 0, 0},
    {SYS_link, KILN__CREATES, NONE, 1, 0},
    {SYS_rename, KILN__READS, NONE, 0, 0},
    {SYS_rename, KILN__REPLACES, NONE, 1, 0},
    {SYS_unlink, KILN__REMOVES, NONE, 0, 0},
    {SYS_rmdir, KILN__REMOVES_FOLDER, NONE, 0, 0},
    {SYS_chmod, KILN__WRITES, NONE, 0, 0},
    {SYS_chown, KILN__WRITES, NONE, 0, 0},
    {SYS_lchown, KILN__WRITES, NONE, 0, 0},
    {SYS_utime, KILN__WRITES, NONE, 0, 0},
    {SYS_utimes, KILN__WRITES, NONE, 0, 0},
    {SYS_futimesat, KILN__WRITES, 0, 1, 0},
    {SYS_fork, KILN__FORKS, NONE, NONE, 0},
    {SYS_vfork, KILN__FORKS, NONE, NONE, 0},
#endif
    /* Paths. */
    {SYS_openat, KILN__OPENS, 0, 1, 0},
    {SYS_newfstatat, KILN__PROBES, 0, 1, 0},
    {SYS_statx, KILN__PROBES, 0, 1, 0},
    {SYS_faccessat, KILN__TESTS_ACCESS, 0, 1, 0},
    {SYS_faccessat2, KILN__TESTS_ACCESS, 0, 1, 0},
    {SYS_readlinkat, KILN__PROBES, 0, 1, 0},
    {SYS_openat2, KILN__OPENS_HOW, 0, 1, 0},
    {SYS_chdir, KILN__PROBES, NONE, 0, 0},
    {SYS_statfs, KILN__PROBES, NONE, 0, 0},
    {SYS_name_to_handle_at, KILN__PROBES, 0, 1, 0},
    {SYS_getdents64, KILN__LISTS, 0, NONE, 0},
    {SYS_execve, KILN__EXECUTES, NONE, 0, 0},
    {SYS_execveat, KILN__EXECUTES, 0, 1, 0},
    {SYS_mkdirat, KILN__CREATES, 0, 1, 0},
    {SYS_mknodat, KILN__CREATES, 0, 1, 0},
    {SYS_symlinkat, KILN__CREATES, 1, 2, 0},
    {SYS_linkat, KILN__READS, 0, 1, 0},
    {SYS_linkat, KILN__CREATES, 2, 3, 0},
    {SYS_renameat, KILN__READS, 0, 1, 0},
    {SYS_renameat, KILN__REPLACES, 2, 3, 0},
    {SYS_renameat2, KILN__READS, 0, 1, 0},
    {SYS_renameat2, KILN__RENAMES_TO, 2, 3, 0},
    {SYS_unlinkat, KILN__UNLINKS, 0, 1, 0},
    {SYS_truncate, KILN__WRITES, NONE, 0, 0},
    {SYS_fchmodat, KILN__WRITES, 0, 1, 0},
    {NR_FCHMODAT2, KILN__WRITES, 0, 1, 0},
    {SYS_fchownat, KILN__WRITES, 0, 1, 0},
    {SYS_utimensat, KILN__WRITES, 0, 1, 0},
    {SYS_setxattr, KILN__WRITES, NONE, 0, 0},
    {SYS_lsetxattr, KILN__WRITES, NONE, 0, 0},
    {NR_SETXATTRAT, KILN__WRITES, 0, 1, 0},
    {SYS_removexattr, KILN__WRITES, NONE, 0, 0},
    {SYS_lremovexattr, KILN__WRITES, NONE, 0, 0},
    {NR_REMOVEXATTRAT, KILN__WRITES, 0, 1, 0},
    {NR_FILE_SETATTR, KILN__WRITES, 0, 1, 0},
    {SYS_getxattr, KILN__READS_ATTRIBUTES, NONE, 0, 0},
    {SYS_lgetxattr, KILN__READS_ATTRIBUTES, NONE, 0, 0},
    {SYS_fgetxattr, KILN__READS_ATTRIBUTES, 0, NONE, 0},
    {NR_GETXATTRAT, KILN__READS_ATTRIBUTES, 0, 1, 0},
    {SYS_listxattr, KILN__READS_ATTRIBUTES, NONE, 0, 0},
    {SYS_llistxattr, KILN__READS_ATTRIBUTES, NONE, 0, 0},
    {SYS_flistxattr, KILN__READS_ATTRIBUTES, 0, NONE, 0},
    {NR_LISTXATTRAT, KILN__READS_ATTRIBUTES, 0, 1, 0},
    {NR_FILE_GETATTR, KILN__OBSERVES, 0, 1, 0},
    {SYS_inotify_add_watch, KILN__OBSERVES, NONE, 1, 0},
    {SYS_fanotify_mark, KILN__OBSERVES, 3, 4, 0},
    /* Other processes, and the view of the file system. */
    {SYS_connect, KILN__ADDRESSES, NONE, 1, 0},
    {SYS_sendto, KILN__ADDRESSES, NONE, 4, ANY},
    {SYS_sendmsg, KILN__SENDS_MESSAGE, NONE, 1, 0},
    {SYS_sendmmsg, KILN__SENDS_MESSAGES, NONE, 1, 0},
    {SYS_bind, KILN__BINDS, 0, 1, 0},
    {SYS_accept, KILN__RECEIVES, 0, NONE, 0},
    {SYS_accept4, KILN__RECEIVES, 0, NONE, 0},
    {SYS_recvfrom, KILN__RECEIVES, 0, NONE, 0},
    {SYS_recvmsg, KILN__RECEIVES, 0, NONE, 0},
    {SYS_recvmmsg, KILN__RECEIVES, 0, NONE, 0},
    {SYS_shmget, KILN__SHARES_BY_KEY, NONE, NONE, 0},
    {SYS_semget, KILN__SHARES_BY_KEY, NONE, NONE, 0},
    {SYS_msgget, KILN__SHARES_BY_KEY, NONE, NONE, 0},
    {SYS_mq_open, KILN__SHARES_BY_KEY, NONE, NONE, 0},
    {SYS_chroot, KILN__CHANGES_VIEW, NONE, NONE, 0},
    {SYS_pivot_root, KILN__CHANGES_VIEW, NONE, NONE, 0},
    {SYS_mount, KILN__CHANGES_VIEW, NONE, NONE, 0},
    {SYS_umount2, KILN__CHANGES_VIEW, NONE, NONE, 0},
    {SYS_move_mount, KILN__CHANGES_VIEW, NONE, NONE, 0},
    {SYS_mount_setattr, KILN__CHANGES_VIEW, NONE, NONE, 0},
    {SYS_open_tree, KILN__CHANGES_VIEW, NONE, NONE, 0},
    {NR_OPEN_TREE_ATTR, KILN__CHANGES_VIEW, NONE, NONE, 0},
    {SYS_fsopen, KILN__CHANGES_VIEW, NONE, NONE, 0},
    {SYS_fspick, KILN__CHANGES_VIEW, NONE, NONE, 0},
    {SYS_setns, KILN__CHANGES_VIEW, NONE, NONE, 0},
    {SYS_unshare, KILN__UNSHARES, NONE, 0, 0},
    {SYS_clone, KILN__CLONES, NONE, 0, 0},
    {SYS_clone3, KILN__CLONES_BY_STRUCTURE, NONE, 0, 0},
    {SYS_setuid, KILN__SETS_USER, NONE, 0, 0},
    {SYS_setfsuid, KILN__SETS_USER, NONE, 0, 0},
    {SYS_setreuid, KILN__SETS_USER, NONE, 1, 0},
    {SYS_setresuid, KILN__SETS_USER, NONE, 2, 0},
    {SYS_setgid, KILN__SETS_GROUP, NONE, 0, 0},
    {SYS_setfsgid, KILN__SETS_GROUP, NONE, 0, 0},
    {SYS_setregid, KILN__SETS_GROUP, NONE, 1, 0},
    {SYS_setresgid, KILN__SETS_GROUP, NONE, 2, 0},
    {SYS_seccomp, KILN__FILTERS, NONE, 1, SECCOMP_FILTER_FLAG_NEW_LISTENER},
    {SYS_ptrace, KILN__TRACES, NONE, NONE, 0},
    /* What the tracer changes for a while (affinity.h). */
    {SYS_sched_getaffinity, KILN__USES_AFFINITY, NONE, 0, 0},
    {SYS_sched_setaffinity, KILN__USES_AFFINITY, NONE, 0, 0},
    /* Signs that the machine has failed a step. */
    {SYS_mmap, KILN__ALLOCATES, NONE, 1, HUGE_SIZE},
    {SYS_mprotect, KILN__ALLOCATES, NONE, 1, HUGE_SIZE},
    {SYS_mremap, KILN__ALLOCATES, NONE, 2, HUGE_SIZE},
    {SYS_fallocate, KILN__ALLOCATES, NONE, NONE, 0},
    {SYS_fsync, KILN__ALLOCATES, NONE, NONE, 0},
    {SYS_fdatasync, KILN__ALLOCATES, NONE, NONE, 0},
    {SYS_flock, KILN__LOCKS, NONE, 1, LOCK_NB},
    {SYS_fcntl, KILN__LOCKS, NONE, 1, TRIES_LOCK},
    {SYS_setrlimit, KILN__SETS_LIMIT, NONE, NONE, 0},
    {SYS_prlimit64, KILN__SETS_LIMIT, NONE, 2, ANY},
    {SYS_kill, KILN__SIGNALS, NONE, 1, 0},
    {SYS_tkill, KILN__SIGNALS, NONE, 1, 0},
    {SYS_tgkill, KILN__SIGNALS, NONE, 2, 0},
    {SYS_pidfd_send_signal, KILN__SIGNALS, NONE, 1, 0},
    {SYS_rt_sigreturn, KILN__RETURNS_FROM_HANDLER, NONE, NONE, 0},
    {SYS_exit_group, KILN__FAILS, NONE, 0, ANY},
};
const size_t KILN__STOPPING_COUNT = KILN__COUNT(KILN__STOPPING_CALLS);

const int KILN__PASSING_CALLS[] = {
#ifdef SYS_open
    SYS_pipe, SYS_dup2, SYS_poll, SYS_select, SYS_epoll_create, SYS_epoll_wait, SYS_eventfd,
    SYS_signalfd, SYS_inotify_init, SYS_pause, SYS_alarm, SYS_time, SYS_getpgrp, SYS_arch_prctl,
    SYS_modify_ldt, SYS_set_thread_area, SYS_get_thread_area,
#endif
    /* Descriptors. */
    SYS_read, SYS_write, SYS_close, SYS_close_range, SYS_fstat, SYS_fstatfs, SYS_lseek, SYS_ioctl,
    SYS_pread64, SYS_pwrite64, SYS_readv, SYS_writev, SYS_preadv, SYS_pwritev, SYS_preadv2,
    SYS_pwritev2, SYS_pipe2, SYS_dup, SYS_dup3, SYS_sendfile, SYS_splice, SYS_tee, SYS_vmsplice,
    SYS_copy_file_range, SYS_ftruncate, SYS_fchdir, SYS_fchmod, SYS_fchown, SYS_fsetxattr,
    SYS_fremovexattr, SYS_readahead, SYS_fadvise64, SYS_sync, SYS_syncfs, SYS_sync_file_range,
    NR_CACHESTAT, SYS_quotactl_fd, SYS_getcwd, SYS_umask, SYS_memfd_create, SYS_memfd_secret,
    SYS_io_setup, SYS_io_destroy, SYS_io_getevents, SYS_io_pgetevents, SYS_io_submit, SYS_io_cancel,
    /* Sockets and waiting. */
    SYS_socket, SYS_socketpair, SYS_listen, SYS_shutdown, SYS_getsockname, SYS_getpeername,
    SYS_setsockopt, SYS_getsockopt, SYS_ppoll, SYS_pselect6, SYS_epoll_create1, SYS_epoll_ctl,
    SYS_epoll_pwait, SYS_epoll_pwait2, SYS_eventfd2, SYS_signalfd4, SYS_inotify_init1,
    SYS_inotify_rm_watch, SYS_fanotify_init, SYS_futex, NR_FUTEX_WAITV, NR_FUTEX_WAKE,
    NR_FUTEX_WAIT, NR_FUTEX_REQUEUE, SYS_set_robust_list, SYS_get_robust_list, SYS_restart_syscall,
    /* Memory. */
    SYS_brk, SYS_munmap, SYS_msync, SYS_mincore, SYS_madvise, SYS_process_madvise,
    SYS_process_mrelease, SYS_mlock, SYS_mlock2, SYS_munlock, SYS_mlockall, SYS_munlockall,
    SYS_mbind, SYS_set_mempolicy, SYS_get_mempolicy, NR_SET_MEMPOLICY_HOME_NODE, SYS_migrate_pages,
    SYS_move_pages, SYS_remap_file_pages, SYS_pkey_mprotect, SYS_pkey_alloc, SYS_pkey_free,
    SYS_membarrier, SYS_userfaultfd, NR_MAP_SHADOW_STACK, NR_MSEAL,
    /* Signals and time. */
    SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigpending, SYS_rt_sigtimedwait,
    SYS_rt_sigqueueinfo, SYS_rt_tgsigqueueinfo, SYS_rt_sigsuspend, SYS_sigaltstack, SYS_getitimer,
    SYS_setitimer, SYS_nanosleep, SYS_clock_nanosleep, SYS_clock_gettime, SYS_clock_getres,
    SYS_gettimeofday, SYS_times, SYS_timer_create, SYS_timer_settime, SYS_timer_gettime,
    SYS_timer_getoverrun, SYS_timer_delete, SYS_timerfd_create, SYS_timerfd_settime,
    SYS_timerfd_gettime,
    /* The process itself. */
    SYS_exit, SYS_wait4, SYS_waitid, SYS_pidfd_open, SYS_getpid, SYS_getppid, SYS_gettid,
    SYS_getpgid, SYS_setpgid, SYS_getsid, SYS_setsid, SYS_getuid, SYS_geteuid, SYS_getresuid,
    SYS_getgid, SYS_getegid, SYS_getresgid, SYS_getgroups, SYS_capget, SYS_getrlimit, SYS_getrusage,
    SYS_prctl, SYS_personality, SYS_set_tid_address, SYS_rseq, NR_RSEQ_SLICE_YIELD,
    SYS_landlock_create_ruleset, SYS_landlock_add_rule, SYS_landlock_restrict_self,
    NR_LSM_GET_SELF_ATTR, NR_LSM_LIST_MODULES,
    /* Scheduling, and the machine. */
    SYS_sched_yield, SYS_sched_setparam, SYS_sched_getparam, SYS_sched_setscheduler,
    SYS_sched_getscheduler, SYS_sched_get_priority_max, SYS_sched_get_priority_min,
    SYS_sched_rr_get_interval, SYS_sched_setattr, SYS_sched_getattr, SYS_getpriority,
    SYS_setpriority, SYS_ioprio_set, SYS_ioprio_get, SYS_getcpu, SYS_uname, SYS_sysinfo,
    SYS_getrandom};
const size_t KILN__PASSING_COUNT = KILN__COUNT(KILN__PASSING_CALLS);

const kiln__descriptor_row KILN__DESCRIPTOR_CALLS[] = {
#ifdef SYS_open
    {SYS_dup2, KILN__COPIES_DESCRIPTOR, 0},
#endif
    {SYS_dup, KILN__COPIES_DESCRIPTOR, 0},      {SYS_dup3, KILN__COPIES_DESCRIPTOR, 0},
    {SYS_fcntl, KILN__COPIES_DESCRIPTOR, 0},    {SYS_read, KILN__READS_DESCRIPTOR, 0},
    {SYS_readv, KILN__READS_DESCRIPTOR, 0},     {SYS_pread64, KILN__READS_DESCRIPTOR, 0},
    {SYS_preadv, KILN__READS_DESCRIPTOR, 0},    {SYS_preadv2, KILN__READS_DESCRIPTOR, 0},
    {SYS_recvfrom, KILN__READS_DESCRIPTOR, 0},  {SYS_recvmsg, KILN__READS_DESCRIPTOR, 0},
    {SYS_splice, KILN__READS_DESCRIPTOR, 0},    {SYS_tee, KILN__READS_DESCRIPTOR, 0},
    {SYS_vmsplice, KILN__READS_DESCRIPTOR, 0},  {SYS_copy_file_range, KILN__READS_DESCRIPTOR, 0},
    {SYS_sendfile, KILN__READS_DESCRIPTOR, 1},  {SYS_mmap, KILN__READS_DESCRIPTOR, 4},
    {SYS_write, KILN__WRITES_DESCRIPTOR, 0},    {SYS_writev, KILN__WRITES_DESCRIPTOR, 0},
    {SYS_pwrite64, KILN__WRITES_DESCRIPTOR, 0}, {SYS_pwritev, KILN__WRITES_DESCRIPTOR, 0},
    {SYS_pwritev2, KILN__WRITES_DESCRIPTOR, 0}, {SYS_sendto, KILN__WRITES_DESCRIPTOR, 0},
    {SYS_sendmsg, KILN__WRITES_DESCRIPTOR, 0},  {SYS_ftruncate, KILN__WRITES_DESCRIPTOR, 0},
    {SYS_sendfile, KILN__WRITES_DESCRIPTOR, 0}, {SYS_tee, KILN__WRITES_DESCRIPTOR, 1},
    {SYS_splice, KILN__WRITES_DESCRIPTOR, 2},   {SYS_copy_file_range, KILN__WRITES_DESCRIPTOR, 2},
};
const size_t KILN__DESCRIPTOR_COUNT = KILN__COUNT(KILN__DESCRIPTOR_CALLS);
