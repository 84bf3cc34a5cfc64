/* Measures free space and limits, and sorts errors and signals by whether the machine caused
 * them. */
#include "tracer/faults.h"

#include "base/procfs.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/quota.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

/* A resource is scarce below its FEW_ value, and a disk counts as full below NO_BYTES. */
enum { FEW_BYTES = 256 << 20, NO_BYTES = 64 << 10, FEW_FILES = 1024, FEW_DESCRIPTORS = 512 };

static uint64_t minimum(uint64_t a, uint64_t b) {
  return a < b ? a : b;
}

/* A limit of 0 means that there is no limit. */
static uint64_t left_of(uint64_t limit, uint64_t used) {
  return !limit ? UINT64_MAX : limit - minimum(limit, used);
}

/* Combines free bytes and free inodes into one figure, so that few inodes count as few bytes. */
static uint64_t usable_space(uint64_t bytes, uint64_t files) {
  return files < FEW_FILES ? minimum(bytes, files * (FEW_BYTES / FEW_FILES)) : bytes;
}

static uint64_t free_space_in_quota(int fd, int type, unsigned id) {
  struct dqblk quota;
  if (syscall(SYS_quotactl_fd, fd, QCMD((unsigned)Q_GETQUOTA, type), id, &quota) != 0)
    return UINT64_MAX;
  uint64_t blocks = quota.dqb_bsoftlimit ? quota.dqb_bsoftlimit : quota.dqb_bhardlimit;
  uint64_t files = quota.dqb_isoftlimit ? quota.dqb_isoftlimit : quota.dqb_ihardlimit;
  return usable_space(left_of(blocks * QIF_DQBLKSIZE, quota.dqb_curspace),
                      left_of(files, quota.dqb_curinodes));
}

/* Returns how many bytes this user may still write in a folder. A file system that reports a total
 * of 0 keeps no count. */
static uint64_t free_space_in(const char *folder) {
  struct statvfs disk;
  uint64_t space = UINT64_MAX;
  int fd = open(folder, O_PATH | O_CLOEXEC);
  if (fd < 0) return space;
  if (fstatvfs(fd, &disk) == 0)
    space = usable_space(disk.f_blocks ? disk.f_bavail * disk.f_frsize : UINT64_MAX,
                         disk.f_files ? disk.f_favail : UINT64_MAX);
  space = minimum(space, free_space_in_quota(fd, USRQUOTA, geteuid()));
  space = minimum(space, free_space_in_quota(fd, GRPQUOTA, getegid()));
  close(fd);
  return space;
}

static rlim_t limit_of(pid_t pid, int resource) {
  struct rlimit limit = {0};
  prlimit(pid, resource, NULL, &limit);
  return limit.rlim_cur;
}

/* Other limits need no check here. Those on the stack and on CPU time show as signals, and the
 * limit on processes shows in fork's result. */
static bool has_tight_limit(pid_t pid) {
  return limit_of(pid, RLIMIT_AS) != RLIM_INFINITY || limit_of(pid, RLIMIT_DATA) != RLIM_INFINITY ||
         limit_of(pid, RLIMIT_FSIZE) != RLIM_INFINITY ||
         limit_of(pid, RLIMIT_NOFILE) < FEW_DESCRIPTORS;
}

static bool never_overcommits(void) {
  kiln__buffer mode = {0};
  bool is_strict =
      kiln__read_file("/proc/sys/vm/overcommit_memory", &mode) && kiln__view(&mode).at[0] == '2';
  kiln__buffer_free(&mode);
  return is_strict;
}

void kiln__check_resources(const kiln__stop *at) {
  if (at->outcome->has_checked_resources) return;
  at->outcome->has_checked_resources = true;
  at->outcome->sees_all_results = has_tight_limit(at->thread->pid) || never_overcommits() ||
                                  free_space_in(at->recorder->before.store->root) < FEW_BYTES;
}

/* Any shortage makes the result uncacheable, and the first is reported as the cause. */
static void note_shortage(const kiln__stop *at, int error, bool is_elsewhere) {
  kiln__mark_uncacheable(at->recorder, "a step met this error:", strerror(error));
  if (at->outcome->shortage) return;
  at->outcome->shortage = error;
  at->outcome->is_short_elsewhere = is_elsewhere;
}

/* A character device other than /dev/null, such as /dev/full, may refuse any write. */
void kiln__check_destination(const kiln__stop *at, const char *path) {
  kiln__path folder;
  struct stat info;
  kiln__bytes parent = kiln__parent(path);
  if (at->outcome->sees_all_results) return;
  if (stat(path, &info) == 0 && S_ISCHR(info.st_mode))
    at->outcome->sees_all_results = !kiln__equal(path, "/dev/null");
  else if (free_space_in(kiln__format(folder, "%.*s/", (int)parent.size, parent.at)) < FEW_BYTES) {
    kiln__check_scratch(at);
    at->outcome->sees_all_results = true;
  }
}

/* There was space at the last check, so the results of the writes since then were not seen. Any of
 * those writes may have failed. */
void kiln__check_scratch(const kiln__stop *at) {
  if (at->outcome->sees_all_results) return;
  uint64_t space = free_space_in(at->recorder->before.store->root);
  if (space >= FEW_BYTES) return;
  at->outcome->sees_all_results = true;
  kiln__mark_failure_uncacheable(at->recorder, "the cache's disk", "was nearly full");
  if (space < NO_BYTES) note_shortage(at, ENOSPC, false);
}

/* A process's table of descriptors doubles as it grows and never shrinks, so its size shows whether
 * the process came near its limit. */
void kiln__check_failure(const kiln__stop *at) {
  kiln__path status;
  pid_t pid = at->thread->pid;
  if (at->outcome->sees_all_results) return;
  long size = kiln__procfs_field(kiln__procfs_path(status, pid, "status"), "FDSize");
  if ((rlim_t)size >= limit_of(pid, RLIMIT_NOFILE))
    kiln__mark_failure_uncacheable(at->recorder, "a step", "was near its limit of open files");
  kiln__check_scratch(at);
}

static bool makes_process(uint64_t number) {
#ifdef SYS_fork
  if (number == SYS_fork || number == SYS_vfork) return true;
#endif
  return number == SYS_clone || number == SYS_clone3;
}

/* Whether ENOMEM from this call means a lack of memory. Some calls return it for an unmapped
 * address, or for an optional feature such as huge pages. */
static bool lacks_memory(const kiln__thread *call) {
  switch (call->number) {
  case SYS_mmap:
    return !(call->args[3] & MAP_HUGETLB);
  case SYS_mremap:
    return call->args[3] & MREMAP_MAYMOVE;
  case SYS_madvise:
  case SYS_mincore:
  case SYS_msync:
  case SYS_mlock:
    return false;
  default:
    return true;
  }
}

/* Whether a call's error means that the machine lacked a resource, or had an I/O error. */
static bool is_shortage(const kiln__thread *call, int error) {
  if (error == ENOMEM) return lacks_memory(call);
  if (error == EAGAIN) return makes_process(call->number);
  return error == ENOSPC || error == EDQUOT || error == EFBIG || error == EMFILE ||
         error == ENFILE || error == EIO || error == ESTALE || error == ENOBUFS;
}

/* Returns the descriptor that a call writes to, or -1. */
static int destination_of(const kiln__thread *call) {
  switch (call->number) {
  case SYS_write:
  case SYS_writev:
  case SYS_pwrite64:
  case SYS_pwritev:
  case SYS_pwritev2:
  case SYS_sendfile:
  case SYS_fallocate:
  case SYS_fsync:
  case SYS_fdatasync:
    return (int)call->args[0];
  case SYS_copy_file_range:
  case SYS_splice:
    return (int)call->args[2];
  default:
    return -1;
  }
}

/* Whether the call writes to a disk other than the store's, where eviction would not help. */
static bool writes_elsewhere(const kiln__stop *at) {
  kiln__path link;
  struct stat file;
  int fd = destination_of(at->thread);
  return fd >= 0 && stat(kiln__descriptor_link(at, fd, link), &file) == 0 &&
         file.st_dev != at->recorder->before.store->liveness.device;
}

static bool met_held_lock(const kiln__thread *call, int error) {
  bool is_locking = call->number == SYS_flock || call->number == SYS_fcntl;
  return is_locking && (error == EAGAIN || error == EACCES);
}

/* EACCES is not handled here. The recorder finds denied paths for itself, and knows where a denial
 * does no harm. */
void kiln__check_result(const kiln__stop *at, uint64_t value, int error) {
  const kiln__thread *call = at->thread;
  /* brk reports a failure by returning the old end of the heap. */
  if (call->number == SYS_brk && value < call->args[0]) error = ENOMEM;
  if (is_shortage(call, error)) note_shortage(at, error, writes_elsewhere(at));
  if (error == EPERM || error == EROFS || error == ETXTBSY || error == E2BIG)
    kiln__mark_failure_uncacheable(at->recorder, "a step met this error:", strerror(error));
  if (met_held_lock(call, error))
    kiln__mark_failure_uncacheable(at->recorder, "a lock", "was held");
  if (!call->sets_limit || error) return;
  bool is_for_another = call->number == SYS_prlimit64 && (pid_t)call->args[0];
  at->outcome->sees_all_results |=
      has_tight_limit(is_for_another ? (pid_t)call->args[0] : call->pid);
}

static bool is_fault(int signal) {
  return signal == SIGSEGV || signal == SIGBUS || signal == SIGILL || signal == SIGFPE ||
         signal == SIGTRAP || signal == SIGSYS;
}

static bool is_over_limit(int signal) {
  return signal == SIGXCPU || signal == SIGXFSZ;
}

static bool asks_to_end(int signal) {
  return signal == SIGTERM || signal == SIGINT || signal == SIGHUP || signal == SIGQUIT ||
         signal == SIGALRM;
}

/* SIGKILL is never overwritten, because it suggests that memory ran out. */
static void record_signal(kiln__outcome *outcome, int signal) {
  if (signal && outcome->signal != SIGKILL) outcome->signal = signal;
}

/* Virtual machines take faults on purpose, and their handlers return; a crash handler never does.
 * So a fault counts only while its handler has not returned. If a second signal arrives meanwhile,
 * the fault counts at once, since the tracer could not tell which handler returned. */
void kiln__check_signal(const kiln__stop *at, int signal) {
  siginfo_t info = {0};
  kiln__thread *thread = at->thread;
  record_signal(at->outcome, thread->fault);
  if (is_fault(signal)) ptrace(PTRACE_GETSIGINFO, thread->pid, 0, &info);
  if (info.si_code > 0) /* The kernel raised the signal; no process sent it. */
    thread->fault = signal;
  else if (is_fault(signal) || signal == SIGABRT || is_over_limit(signal) || asks_to_end(signal))
    record_signal(at->outcome, signal);
  if (is_over_limit(signal)) at->outcome->crash = signal;
}

/* SIGKILL is no crash if the step sent one itself, since a step may kill its own helper. */
void kiln__check_exit(kiln__outcome *outcome, const kiln__thread *thread, int status) {
  int signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
  if (thread) record_signal(outcome, thread->fault);
  if (signal != SIGPIPE) record_signal(outcome, signal);
  if (is_fault(signal) || signal == SIGABRT || (signal == SIGKILL && !outcome->has_sent_kill))
    outcome->crash = signal;
}
