/* Preloaded to inject a fault: while the file FULL_DISK_SWITCH exists, writes to files below
 * FULL_DISK_FOLDER fail with ENOSPC. Steps do not inherit it, unless LD_PRELOAD is passed on. */
#include <errno.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

static bool is_full(int fd) {
  const char *folder = getenv("FULL_DISK_FOLDER"), *full = getenv("FULL_DISK_SWITCH");
  char link[64], path[PATH_MAX] = "";
  if (!folder || !full || access(full, F_OK) != 0) return false;
  snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
  if (readlink(link, path, sizeof path - 1) < 0) return false;
  errno = ENOSPC;
  return strncmp(path, folder, strlen(folder)) == 0;
}

ssize_t write(int fd, const void *data, size_t size) {
  return is_full(fd) ? -1 : syscall(SYS_write, fd, data, size);
}

ssize_t pwrite(int fd, const void *data, size_t size, off_t at) {
  return is_full(fd) ? -1 : syscall(SYS_pwrite64, fd, data, size, at);
}

ssize_t writev(int fd, const struct iovec *parts, int count) {
  return is_full(fd) ? -1 : syscall(SYS_writev, fd, parts, count);
}
