/* Makes one kind of system call, named by its first argument, on the path in its second. Prints 1
 * if that succeeded and 0 if not. */
#include <fcntl.h>
#include <linux/openat2.h>
#include <netinet/in.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/shm.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <unistd.h>

enum { PAGE = 4096, NO_SUCH_CALL = 1000 };

static const char *kind;
static char *page;

static bool is(const char *name) {
  return strcmp(kind, name) == 0;
}

static bool opens_in_root(const char *root, const char *path) {
  struct open_how how = {.resolve = RESOLVE_IN_ROOT};
  return syscall(SYS_openat2, open(root, O_PATH), path, &how, sizeof how) >= 0;
}

static bool listens(int family, const void *address, socklen_t size) {
  int server = socket(family, SOCK_STREAM | SOCK_NONBLOCK, 0);
  if (bind(server, address, size) != 0 || listen(server, 1) != 0) return false;
  if (!is("bind")) accept(server, NULL, NULL);
  return true;
}

static bool serves(const char *path) {
  struct sockaddr_in port = {AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  struct sockaddr_un file = {.sun_family = AF_UNIX};
  if (!path[0]) return listens(AF_INET, &port, sizeof port);
  snprintf(file.sun_path, sizeof file.sun_path, "%s", path);
  return listens(AF_UNIX, &file, sizeof file) && unlink(path) == 0;
}

static bool is_traceable(void) {
  int status = 1;
  if (fork() == 0) _exit(ptrace(PTRACE_TRACEME, 0, 0, 0) != 0);
  wait(&status);
  return status == 0;
}

static void give_up(int signal) {
  (void)signal;
  _exit(1);
}

static void repair(int signal) {
  (void)signal;
  mprotect(page, PAGE, PROT_WRITE); // NOLINT(bugprone-signal-handler)
}

static bool survives_fault(void (*handler)(int)) {
  page = mmap(NULL, PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  signal(SIGSEGV, handler);
  *(volatile char *)page = 1;
  return true;
}

static bool allocates(const char *megabytes) {
  size_t size = strtoull(megabytes, NULL, 10) << 20;
  return mmap(NULL, size, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED;
}

static bool run(const char *path) {
  if (is("statfs")) return statfs(path, &(struct statfs){0}) == 0;
  if (is("write")) return open(path, O_WRONLY) >= 0;
  if (is("overwrite")) return open(path, O_WRONLY | O_TRUNC) >= 0;
  if (is("truncate")) return truncate(path, 0) == 0;
  if (is("chmod")) return chmod(path, 0644) == 0;
  if (is("chown")) return chown(path, -1, -1) == 0;
  if (is("utimensat")) return utimensat(AT_FDCWD, path, NULL, 0) == 0;
  if (is("listxattr")) return listxattr(path, NULL, 0) >= 0;
  if (is("getxattr")) return getxattr(path, "user.mark", NULL, 0) >= 0;
  if (is("setxattr")) return setxattr(path, "user.mark", "1", 1, 0) == 0;
  if (is("unlink")) return unlink(path) == 0;
  if (is("rmdir")) return rmdir(path) == 0;
  if (is("in-root")) return opens_in_root(path, "/../link");
  if (is("inotify")) return inotify_add_watch(inotify_init(), path, IN_MODIFY) >= 0;
  if (is("unknown")) return syscall(NO_SUCH_CALL, path) != 0;
  if (is("shm")) return shmctl(shmget(IPC_PRIVATE, PAGE, 0600), IPC_RMID, NULL) == 0;
  if (is("unshare")) return unshare(CLONE_NEWNS) <= 0;
  if (is("bind") || is("serve")) return serves(path);
  if (is("ptrace")) return is_traceable();
  if (is("crash") || is("repair")) return survives_fault(is("crash") ? give_up : repair);
  if (is("allocate")) return allocates(path);
  if (!is("hoard")) abort();
  while (dup(STDIN_FILENO) >= 0) continue;
  exit(1);
}

int main(int count, char **words) {
  kind = words[1];
  printf("%d", run(count > 2 ? words[2] : ""));
}
