/* Preloaded to inject a fault into calls on paths that hold FAULT_PATH. FAULT is one of:
 *
 *   busy       nothing can be removed
 *   absent     each process's first read-only open of an output named "out" fails with ENOENT
 *   stale      the same, with ESTALE
 *   exists     the first name that a process renames to is taken, by what cannot be seen
 *   no-locks   locks fail
 *   all-locks  locks do nothing, and succeed
 *   hang       looking at a file never ends
 *   nfs        the file system is said to be NFS
 *   big-pages  pages are said to have 64 KiB, as on some Arm machines
 *   stop       the process stops itself once it has locked the index for writing
 *   stall      the process stops itself before its first rename of what is there
 *
 * Each time, the file FAULT_WITNESS is made, so that a test can tell that its fault struck. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool strikes(const char *fault, const char *path, int error) {
  const char *chosen = getenv("FAULT"), *part = getenv("FAULT_PATH");
  if (!chosen || !part || strcmp(chosen, fault) != 0 || !strstr(path, part)) return false;
  close((int)syscall(SYS_openat, AT_FDCWD, getenv("FAULT_WITNESS"), O_WRONLY | O_CREAT, 0666));
  errno = error;
  return true;
}

static bool ends_with(const char *path, const char *end) {
  return strlen(path) >= strlen(end) && strcmp(path + strlen(path) - strlen(end), end) == 0;
}

static const char *path_of(int fd, char path[PATH_MAX]) {
  char link[64];
  snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
  ssize_t size = readlink(link, path, PATH_MAX - 1);
  path[size < 0 ? 0 : size] = '\0';
  return path;
}

int unlink(const char *path) {
  return strikes("busy", path, EBUSY) ? -1 : unlinkat(AT_FDCWD, path, 0);
}

int rmdir(const char *path) {
  return strikes("busy", path, EBUSY) ? -1 : unlinkat(AT_FDCWD, path, AT_REMOVEDIR);
}

int open(const char *path, int flags, ...) {
  static bool struck;
  va_list args;
  va_start(args, flags);
  mode_t mode = flags & O_CREAT ? va_arg(args, mode_t) : 0;
  va_end(args);
  if (!struck && (flags & O_ACCMODE) == O_RDONLY && ends_with(path, "/out") &&
      (struck = strikes("absent", path, ENOENT) || strikes("stale", path, ESTALE)))
    return -1;
  return openat(AT_FDCWD, path, flags, mode);
}

int lstat(const char *path, struct stat *info) {
  while (strikes("hang", path, 0)) pause();
  return fstatat(AT_FDCWD, path, info, AT_SYMLINK_NOFOLLOW);
}

int rename(const char *from, const char *to) {
  static char taken[PATH_MAX];
  static bool has_stalled;
  if (!has_stalled && (has_stalled = strikes("stall", from, 0))) raise(SIGSTOP);
  if ((!taken[0] || strcmp(taken, to) == 0) && strikes("exists", to, EEXIST)) {
    memcpy(taken, to, strlen(to) + 1);
    return -1;
  }
  return renameat(AT_FDCWD, from, AT_FDCWD, to);
}

int statfs(const char *path, struct statfs *mount) {
  enum { NFS = 0x6969 };
  int result = (int)syscall(SYS_statfs, path, mount);
  if (result == 0 && strikes("nfs", path, 0)) mount->f_type = NFS;
  return result;
}

long sysconf(int name) {
  long (*real)(int) = NULL;
  if (name == _SC_PAGESIZE && strikes("big-pages", "", 0)) return 64 << 10;
  *(void **)&real = dlsym(RTLD_NEXT, "sysconf");
  return real(name);
}

int getpagesize(void) {
  return (int)sysconf(_SC_PAGESIZE);
}

int flock(int fd, int operation) {
  char path[PATH_MAX];
  if (strikes("no-locks", path_of(fd, path), ENOLCK)) return -1;
  if (strikes("all-locks", path, 0)) return 0;
  int result = (int)syscall(SYS_flock, fd, operation);
  if (result == 0 && (operation & LOCK_EX) && ends_with(path, "/v1") && strikes("stop", path, 0))
    raise(SIGSTOP);
  return result;
}
