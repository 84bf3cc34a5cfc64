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

enum { FEW_BYTES = 256 << 20, NO_BYTES = 64 << 10, FEW_FILES = 1024, FEW_DESCRIPTORS = 512 };

static uint64_t least(uint64_t a, uint64_t b) {
  return a < b ? a : b;
}

static uint64_t left_of(uint64_t limit, uint64_t used) {
  return !limit ? UINT64_MAX : limit - least(limit, used);
}

/* Each file that may still be made counts as a share of the bytes. */
static uint64_t room_for(uint64_t bytes, uint64_t files) {
  return files < FEW_FILES ? least(bytes, files * (FEW_BYTES / FEW_FILES)) : bytes;
}

static uint64_t room_in_quota(int fd, int type, unsigned id) {
  struct dqblk quota;
  if (syscall(SYS_quotactl_fd, fd, QCMD((unsigned)Q_GETQUOTA, type), id, &quota) != 0)
    return UINT64_MAX;
  uint64_t blocks = quota.dqb_bsoftlimit ? quota.dqb_bsoftlimit : quota.dqb_bhardlimit;
  uint64_t files = quota.dqb_isoftlimit ? quota.dqb_isoftlimit : quota.dqb_ihardlimit;
  return room_for(left_of(blocks * QIF_DQBLKSIZE, quota.dqb_curspace),
                  left_of(files, quota.dqb_curinodes));
}

/* How many bytes this user may still write in a folder. A total of 0 means that none is kept. */
static uint64_t room_in(const char *folder) {
  struct statvfs disk;
  uint64_t room = UINT64_MAX;
  int fd = open(folder, O_PATH | O_CLOEXEC);
  if (fd < 0) return room;
  if (fstatvfs(fd, &disk) == 0)
    room = room_for(disk.f_blocks ? disk.f_bavail * disk.f_frsize : UINT64_MAX,
                    disk.f_files ? disk.f_favail : UINT64_MAX);
  room = least(room, room_in_quota(fd, USRQUOTA, geteuid()));
  room = least(room, room_in_quota(fd, GRPQUOTA, getegid()));
  close(fd);
  return room;
}

static rlim_t limit_of(pid_t pid, int resource) {
  struct rlimit limit = {0};
  prlimit(pid, resource, NULL, &limit);
  return limit.rlim_cur;
}

/* Limits on the stack and on CPU time show as signals, and that on processes in fork's result. */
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

void kiln__survey(const kiln__stop *at) {
  if (at->outcome->is_surveyed) return;
  at->outcome->is_surveyed = true;
  at->outcome->is_strained = has_tight_limit(at->thread->pid) || never_overcommits() ||
                             room_in(at->recorder->before.store->root) < FEW_BYTES;
}

static void note_shortage(const kiln__stop *at, int error, bool is_elsewhere) {
  kiln__mark_uncacheable(at->recorder, "a step met this error:", strerror(error));
  if (at->outcome->shortage) return;
  at->outcome->shortage = error;
  at->outcome->is_short_elsewhere = is_elsewhere;
}

void kiln__check_destination(const kiln__stop *at, const char *path) {
  kiln__path folder;
  struct stat info;
  kiln__bytes parent = kiln__parent(path);
  if (at->outcome->is_strained) return;
  if (stat(path, &info) == 0 && S_ISCHR(info.st_mode))
    at->outcome->is_strained = !kiln__equal(path, "/dev/null");
  else if (room_in(kiln__format(folder, "%.*s/", (int)parent.size, parent.at)) < FEW_BYTES) {
    kiln__check_scratch(at);
    at->outcome->is_strained = true;
  }
}

/* There was room at the last look, so the results of the writes since then have not been seen. */
void kiln__check_scratch(const kiln__stop *at) {
  if (at->outcome->is_strained) return;
  uint64_t room = room_in(at->recorder->before.store->root);
  if (room >= FEW_BYTES) return;
  at->outcome->is_strained = true;
  kiln__mark_failure_uncacheable(at->recorder, "the cache's disk", "was nearly full");
  if (room < NO_BYTES) note_shortage(at, ENOSPC, false);
}

/* A table of descriptors grows by doubling, and never shrinks. */
void kiln__check_failure(const kiln__stop *at) {
  kiln__path status;
  pid_t pid = at->thread->pid;
  if (at->outcome->is_strained) return;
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

/* Some calls say ENOMEM of an address that is not mapped, or of a wish that programs do without. */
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

static bool is_shortage(const kiln__thread *call, int error) {
  if (error == ENOMEM) return lacks_memory(call);
  if (error == EAGAIN) return makes_process(call->number);
  return error == ENOSPC || error == EDQUOT || error == EFBIG || error == EMFILE ||
         error == ENFILE || error == EIO || error == ESTALE || error == ENOBUFS;
}

/* The descriptor that a call writes to, or -1. */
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

/* The recorder finds for itself what is denied with EACCES, and knows where that does no harm. */
void kiln__judge_result(const kiln__stop *at, uint64_t value, int error) {
  const kiln__thread *call = at->thread;
  if (call->number == SYS_brk && value < call->args[0]) error = ENOMEM; /* It gives the old end. */
  if (is_shortage(call, error)) note_shortage(at, error, writes_elsewhere(at));
  if (error == EPERM || error == EROFS || error == ETXTBSY || error == E2BIG)
    kiln__mark_failure_uncacheable(at->recorder, "a step met this error:", strerror(error));
  if (met_held_lock(call, error))
    kiln__mark_failure_uncacheable(at->recorder, "a lock", "was held");
  if (!call->sets_limit || error) return;
  bool is_for_another = call->number == SYS_prlimit64 && (pid_t)call->args[0];
  at->outcome->is_strained |= has_tight_limit(is_for_another ? (pid_t)call->args[0] : call->pid);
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

static void blame(kiln__outcome *outcome, int signal) {
  if (signal && outcome->signal != SIGKILL) outcome->signal = signal;
}

/* Virtual machines take faults on purpose, and their handlers return; a crash handler never does.
 * With a second signal under way, it could not be told which handler had returned. */
void kiln__judge_signal(const kiln__stop *at, int signal) {
  siginfo_t info = {0};
  kiln__thread *thread = at->thread;
  blame(at->outcome, thread->fault);
  if (is_fault(signal)) ptrace(PTRACE_GETSIGINFO, thread->pid, 0, &info);
  if (info.si_code > 0)
    thread->fault = signal;
  else if (is_fault(signal) || signal == SIGABRT || is_over_limit(signal) || asks_to_end(signal))
    blame(at->outcome, signal);
  if (is_over_limit(signal)) at->outcome->crash = signal;
}

/* A step may well kill a helper of its own. */
void kiln__judge_death(kiln__outcome *outcome, const kiln__thread *thread, int status) {
  int signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
  if (thread) blame(outcome, thread->fault);
  if (signal != SIGPIPE) blame(outcome, signal);
  if (is_fault(signal) || signal == SIGABRT || (signal == SIGKILL && !outcome->has_sent_kill))
    outcome->crash = signal;
}
