/* Parses the text files in /proc, and translates between PID namespaces. */
#include "base/procfs.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LEVELS_MAX = 33 };          /* PID namespaces nest 32 deep. */
enum { PIDFD_OF_THREAD = O_EXCL }; /* This is PIDFD_THREAD, which Linux has from 6.9. */
enum { REMEMBERED = 64 };          /* how many of search_for_number's answers are kept */

/* Reads the integers that follow "label:" on a line of a file, and returns their count. */
static int read_numbers(const char *path, const char *label, long numbers[LEVELS_MAX]) {
  kiln__buffer text = {0};
  kiln__path start;
  int count = 0;
  kiln__append(&text, "\n", 1); /* Now the first line also follows a newline. */
  kiln__read_file(path, &text);
  kiln__append(&text, "", 1);
  kiln__format(start, "\n%s:", label);
  char *at = text.failed ? NULL : strstr(text.at, start);
  if (at) at += strlen(start);
  while (at && *at == '\t' && count < LEVELS_MAX) numbers[count++] = strtol(at, &at, 10);
  kiln__buffer_free(&text);
  return count;
}

long kiln__procfs_field(const char *path, const char *label) {
  long numbers[LEVELS_MAX];
  return read_numbers(path, label, numbers) ? numbers[0] : 0;
}

pid_t kiln__procfs_parent(pid_t number) {
  kiln__path path;
  return (pid_t)kiln__procfs_field(kiln__format(path, "/proc/%d/status", number), "PPid");
}

/* Returns how many levels this process's PID namespace lies below that of /proc. The field NSpid
 * lists the process's id at each level. */
static int namespace_depth(void) {
  static _Atomic int known = -1;
  long numbers[LEVELS_MAX];
  if (known < 0) {
    int count = read_numbers("/proc/self/status", "NSpid", numbers);
    known = count ? count - 1 : 0;
  }
  return known;
}

bool kiln__has_procfs(void) {
  return access("/proc/self/status", R_OK) == 0;
}

/* Whether the process or thread with this number has this pid, in this process's namespace. */
static bool has_pid(pid_t number, pid_t pid) {
  kiln__path path, own, other;
  return kiln__procfs_pid(number) == pid && kiln__read_link("/proc/self/ns/pid", own) &&
         kiln__read_link(kiln__format(path, "/proc/%d/ns/pid", number), other) &&
         kiln__equal(own, other);
}

typedef struct {
  pid_t pid, number;
} translation;

static bool try_thread(void *context, const char *path, const char *name) {
  translation *sought = context;
  pid_t number = (pid_t)strtol(name, NULL, 10);
  (void)path;
  if (has_pid(number, sought->pid)) sought->number = number;
  return !sought->number;
}

/* Most of the processes are outside this namespace, and so have no pid in it. */
static bool try_process(void *context, const char *path, const char *name) {
  const translation *sought = context;
  kiln__path threads;
  pid_t number = (pid_t)strtol(name, NULL, 10);
  if (number > 0 && kiln__procfs_pid(number))
    kiln__each_in(kiln__join(threads, path, "task"), try_thread, context);
  return !sought->number;
}

/* Searches all of /proc for a pid. That is slow, so the latest answers are tried first. */
static pid_t search_for_number(pid_t pid) {
  static _Atomic pid_t latest[REMEMBERED];
  _Atomic pid_t *remembered = &latest[(unsigned)pid % REMEMBERED];
  pid_t guess = *remembered;
  if (guess && has_pid(guess, pid)) return guess;
  translation sought = {.pid = pid};
  kiln__each_in("/proc", try_process, &sought);
  *remembered = sought.number;
  return sought.number;
}

/* A pidfd's fdinfo gives the process's id in the namespace of the /proc through which it is
 * read. A sandbox may refuse pidfds, and a thread has none before Linux 6.9. */
pid_t kiln__procfs_number(pid_t pid) {
  kiln__path path;
  if (namespace_depth() == 0) return pid;
  int fd = (int)syscall(SYS_pidfd_open, pid, PIDFD_OF_THREAD);
  if (fd < 0) fd = (int)syscall(SYS_pidfd_open, pid, 0);
  if (fd < 0) return errno == ESRCH || pid <= 0 ? 0 : search_for_number(pid);
  long number = kiln__procfs_field(kiln__format(path, "/proc/self/fdinfo/%d", fd), "Pid");
  close(fd);
  return number > 0 ? (pid_t)number : 0;
}

pid_t kiln__procfs_pid(pid_t number) {
  kiln__path path;
  long numbers[LEVELS_MAX];
  if (namespace_depth() == 0) return number;
  int count = read_numbers(kiln__format(path, "/proc/%d/status", number), "NSpid", numbers);
  return count > namespace_depth() ? (pid_t)numbers[namespace_depth()] : 0;
}

char *kiln__procfs_path(kiln__path path, pid_t pid, const char *name) {
  return kiln__format(path, "/proc/%d/%s", kiln__procfs_number(pid), name);
}

typedef struct {
  uint64_t address;
  kiln__mapping_visitor *visit;
  void *context;
  const char *previous; /* the file of the last line that had one */
} mapping_search;

static bool visit_mapping(void *context, char *line) {
  mapping_search *search = context;
  const char *file = strchr(line, '/');
  if (!file) return true;
  uint64_t start = strtoull(line, &line, 16);
  uint64_t end = strtoull(line + 1, NULL, 16);
  bool holds_address = start <= search->address && search->address < end;
  if (holds_address || !kiln__equal(file, search->previous))
    search->visit(search->context, file, holds_address);
  search->previous = file;
  return true;
}

bool kiln__procfs_mappings(const char *path, uint64_t address, kiln__mapping_visitor *visit,
                           void *context) {
  return kiln__each_line(path, visit_mapping, &(mapping_search){address, visit, context, ""});
}

bool kiln__can_wait_for(pid_t pid) {
  return waitid(P_PID, (id_t)pid, &(siginfo_t){0}, WEXITED | WNOHANG | WNOWAIT | __WALL) == 0;
}

bool kiln__is_this_program(const struct stat *file) {
  struct stat own;
  return stat("/proc/self/exe", &own) == 0 && file->st_dev == own.st_dev &&
         file->st_ino == own.st_ino;
}
