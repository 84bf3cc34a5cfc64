#include "watch/calls.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <unistd.h>

#if defined(__x86_64__)
#define NATIVE_ARCH AUDIT_ARCH_X86_64
#elif defined(__aarch64__)
#define NATIVE_ARCH AUDIT_ARCH_AARCH64
#else
#error "watching needs this architecture's audit number"
#endif

enum { NONE = -1, X32_CALLS = 0x40000000, SHEBANG_MAX = 256, INTERPRETERS_MAX = 4 };

/* Beyond the uses that the recorder knows, which need a closer look at the call. */
enum { OPENS = 100, OPENS_HOW, EXECUTES, ADDRESSES, SENDS_MESSAGE, CHANGES_VIEW };

/* Which arguments hold the folder's descriptor and the path or address. A call with two paths has
 * two rows. */
static const struct call {
  int number, folder, path, use;
} CALLS[] = {
#ifdef SYS_open
    {SYS_readlink, NONE, 0, KILN__PROBES},
    {SYS_access, NONE, 0, KILN__PROBES},
    {SYS_stat, NONE, 0, KILN__PROBES},
    {SYS_lstat, NONE, 0, KILN__PROBES},
    {SYS_open, NONE, 0, OPENS},
    {SYS_creat, NONE, 0, KILN__OVERWRITES},
    {SYS_getdents, 0, NONE, KILN__LISTS},
    {SYS_mkdir, NONE, 0, KILN__CREATES},
    {SYS_mknod, NONE, 0, KILN__CREATES},
    {SYS_symlink, NONE, 1, KILN__CREATES},
    {SYS_link, NONE, 0, KILN__READS},
    {SYS_link, NONE, 1, KILN__CREATES},
    {SYS_rename, NONE, 0, KILN__READS},
    {SYS_rename, NONE, 1, KILN__REPLACES},
    {SYS_unlink, NONE, 0, KILN__REPLACES},
#endif
    {SYS_openat, 0, 1, OPENS},
    {SYS_newfstatat, 0, 1, KILN__PROBES},
    {SYS_statx, 0, 1, KILN__PROBES},
    {SYS_faccessat, 0, 1, KILN__PROBES},
    {SYS_faccessat2, 0, 1, KILN__PROBES},
    {SYS_readlinkat, 0, 1, KILN__PROBES},
    {SYS_openat2, 0, 1, OPENS_HOW},
    {SYS_chdir, NONE, 0, KILN__PROBES},
    {SYS_getdents64, 0, NONE, KILN__LISTS},
    {SYS_execve, NONE, 0, EXECUTES},
    {SYS_execveat, 0, 1, EXECUTES},
    {SYS_mkdirat, 0, 1, KILN__CREATES},
    {SYS_mknodat, 0, 1, KILN__CREATES},
    {SYS_symlinkat, 1, 2, KILN__CREATES},
    {SYS_linkat, 0, 1, KILN__READS},
    {SYS_linkat, 2, 3, KILN__CREATES},
    {SYS_renameat, 0, 1, KILN__READS},
    {SYS_renameat, 2, 3, KILN__REPLACES},
    {SYS_renameat2, 0, 1, KILN__READS},
    {SYS_renameat2, 2, 3, KILN__REPLACES},
    {SYS_unlinkat, 0, 1, KILN__REPLACES},
    {SYS_connect, NONE, 1, ADDRESSES},
    {SYS_sendto, NONE, 4, ADDRESSES},
    {SYS_sendmsg, NONE, 1, SENDS_MESSAGE},
    {SYS_sendmmsg, NONE, 1, SENDS_MESSAGE},
    {SYS_chroot, NONE, NONE, CHANGES_VIEW},
    {SYS_pivot_root, NONE, NONE, CHANGES_VIEW},
    {SYS_mount, NONE, NONE, CHANGES_VIEW},
    {SYS_move_mount, NONE, NONE, CHANGES_VIEW},
    {SYS_setns, NONE, NONE, CHANGES_VIEW},
};

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define JUMP(test, value, yes, no) BPF_JUMP(BPF_JMP | (test) | BPF_K, value, yes, no)
#define RETURN(action) BPF_STMT(BPF_RET | BPF_K, action)

void kiln__install_filter(void) {
  enum { PRELUDE = 6, ROWS = KILN__COUNT(CALLS) };
  /* Opens through io_uring would go unseen; programs fall back when it is absent. */
  struct sock_filter code[PRELUDE + ROWS + 2] = {
      LOAD(arch),
      JUMP(BPF_JEQ, NATIVE_ARCH, 0, ROWS + 5),
      LOAD(nr),
      JUMP(BPF_JGE, X32_CALLS, ROWS + 3, 0),
      JUMP(BPF_JEQ, SYS_io_uring_setup, 0, 1),
      RETURN(SECCOMP_RET_ERRNO | ENOSYS),
      [PRELUDE + ROWS] = RETURN(SECCOMP_RET_ALLOW),
      RETURN(SECCOMP_RET_TRACE),
  };
  for (int i = 0; i < ROWS; i++)
    code[PRELUDE + i] =
        (struct sock_filter)JUMP(BPF_JEQ, (unsigned)CALLS[i].number, (__u8)(ROWS - i), 0);
  struct sock_fprog program = {KILN__COUNT(code), code};
  prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  /* Without SPEC_ALLOW, older kernels slow a filtered process with Spectre mitigations. */
  if (syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_SPEC_ALLOW, &program) != 0)
    syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &program);
}

typedef struct {
  kiln__recorder *recorder;
  pid_t pid;
  const uint64_t *args;
} stop;

/* Returns how much could be read. A bad address fails the call too, and so matters no more. */
static size_t peek(const stop *at, uint64_t address, void *room, size_t size) {
  struct iovec local = {room, size}, remote = {(void *)address, size}; // NOLINT(*-int-to-ptr)
  ssize_t got = process_vm_readv(at->pid, &local, 1, &remote, 1, 0);
  if (got < 0 && errno != EFAULT && errno != ESRCH)
    kiln__doubt(at->recorder, "a program", "hid the paths it used");
  return got < 0 ? 0 : (size_t)got;
}

/* Reads in short pieces that never cross a page, as most paths are short. */
static bool peek_path(const stop *at, uint64_t address, kiln__path path) {
  enum { PIECE = 512 };
  for (size_t size = 0, got; size + PIECE <= PATH_MAX; size += got) {
    got = peek(at, address + size, path + size, PIECE - (address + size) % PIECE);
    if (got == 0 || memchr(path + size, '\0', got)) return got > 0;
  }
  kiln__doubt(at->recorder, "a path", "is too long to follow");
  return false;
}

static const char *absolute(const stop *at, int folder, const char *name, kiln__path path) {
  kiln__path link, base;
  if (name[0] == '/') return name;
  if (folder == AT_FDCWD)
    kiln__format(link, "/proc/%d/cwd", at->pid);
  else
    kiln__format(link, "/proc/%d/fd/%d", at->pid, folder);
  if (kiln__read_link(link, base)) return kiln__join(path, base, name);
  if (errno != ENOENT) kiln__doubt(at->recorder, "a program", "hid the paths it used");
  return "";
}

static void note(const stop *at, const char *path, kiln__use use) {
  kiln__note(at->recorder, at->pid, path, use);
}

static void note_open(const stop *at, const char *path, uint64_t flags) {
  bool writes_only = (flags & O_ACCMODE) == O_WRONLY;
  if (flags & O_PATH)
    note(at, path, KILN__PROBES);
  else if ((flags & O_CREAT) && (flags & O_EXCL))
    note(at, path, KILN__CREATES);
  else if (flags & O_TRUNC)
    note(at, path, KILN__OVERWRITES);
  else if (!writes_only)
    note(at, path, flags & O_CREAT ? KILN__UPDATES : KILN__READS);
}

static bool read_shebang(const char *script, char line[SHEBANG_MAX], const char **interpreter) {
  int fd = open(script, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (fd < 0) return false;
  ssize_t size = pread(fd, line, SHEBANG_MAX - 1, 0);
  close(fd);
  if (size < 2 || line[0] != '#' || line[1] != '!') return false;
  line[size] = '\0';
  char *name = line + 2 + strspn(line + 2, " \t");
  name[strcspn(name, " \t\n")] = '\0';
  *interpreter = name;
  return true;
}

/* The kernel opens a script's interpreter by itself. */
static void note_program(const stop *at, const char *path, int depth) {
  char line[SHEBANG_MAX];
  const char *interpreter;
  kiln__path room;
  note(at, path, KILN__READS);
  if (depth < INTERPRETERS_MAX && read_shebang(path, line, &interpreter))
    note_program(at, absolute(at, AT_FDCWD, interpreter, room), depth + 1);
}

/* What a service reads on a step's behalf cannot be seen. Netlink is the kernel's, like /proc. */
static void note_address(const stop *at, uint64_t address, uint64_t size) {
  union {
    struct sockaddr_un address;
    char with_nul[sizeof(struct sockaddr_un) + 1];
  } to = {.with_nul = {0}};
  kiln__path room;
  if (address) peek(at, address, &to, size < sizeof to.address ? size : sizeof to.address);
  const char *name = to.with_nul + offsetof(struct sockaddr_un, sun_path);
  if (to.address.sun_family == AF_UNIX && name[0])
    note(at, absolute(at, AT_FDCWD, name, room), KILN__CONNECTS);
  else if (to.address.sun_family != AF_UNSPEC && to.address.sun_family != AF_NETLINK)
    kiln__doubt(at->recorder, "a step", "connected to a service");
}

static void note_message(const stop *at, uint64_t address) {
  struct msghdr message = {0};
  peek(at, address, &message, sizeof message);
  note_address(at, (uintptr_t)message.msg_name, message.msg_namelen);
}

static void note_path_call(const stop *at, const struct call *call) {
  kiln__path name, room;
  uint64_t flags = 0;
  name[0] = '\0';
  /* An empty path means the descriptor, which was seen when it was opened. */
  if (call->path != NONE && (!peek_path(at, at->args[call->path], name) || !name[0])) return;
  int folder = call->folder == NONE ? AT_FDCWD : (int)at->args[call->folder];
  const char *path = absolute(at, folder, name, room);
  if (call->use == OPENS) flags = at->args[call->path + 1];
  if (call->use == OPENS_HOW) peek(at, at->args[call->path + 1], &flags, sizeof flags);
  if (call->use == OPENS || call->use == OPENS_HOW)
    note_open(at, path, flags);
  else if (call->use == EXECUTES)
    note_program(at, path, 0);
  else
    note(at, path, (kiln__use)call->use);
}

bool kiln__note_call(kiln__recorder *recorder, pid_t pid) {
  struct __ptrace_syscall_info info = {0};
  if (ptrace(PTRACE_GET_SYSCALL_INFO, pid, sizeof info, &info) < 0) return errno == ESRCH;
  if (info.arch != NATIVE_ARCH || info.seccomp.nr >= X32_CALLS) {
    kiln__doubt(recorder, "a program", "is for another architecture");
    return true;
  }
  stop at = {recorder, pid, info.seccomp.args};
  for (const struct call *call = CALLS; call < CALLS + KILN__COUNT(CALLS); call++) {
    if ((uint64_t)call->number != info.seccomp.nr) continue;
    if (call->use == ADDRESSES)
      note_address(&at, at.args[call->path], at.args[call->path + 1]);
    else if (call->use == SENDS_MESSAGE)
      note_message(&at, at.args[call->path]);
    else if (call->use == CHANGES_VIEW)
      kiln__doubt(recorder, "a step", "changed its view of the file system");
    else
      note_path_call(&at, call);
  }
  return true;
}

void kiln__note_image(kiln__recorder *recorder, pid_t pid) {
  kiln__buffer maps = {0};
  kiln__path path;
  if (!kiln__read_file(kiln__format(path, "/proc/%d/maps", pid), &maps))
    kiln__doubt(recorder, "a program", "hid the paths it used");
  kiln__append(&maps, "", 1);
  for (char *rest = maps.failed ? NULL : maps.at; rest;) {
    const char *file = strchr(strsep(&rest, "\n"), '/');
    if (file) kiln__note(recorder, pid, file, KILN__PROBES);
  }
  kiln__buffer_free(&maps);
}
