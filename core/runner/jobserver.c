/* Finds make's jobserver, which MAKEFLAGS names as --jobserver-auth=fifo:PATH since make 4.4, and
 * as --jobserver-auth=READ_FD,WRITE_FD before that. */
#include "runner/jobserver.h"

#include "base/procfs.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

static const char OPTION[] = "--jobserver-auth=";
static const char FIFO[] = "fifo:";

/* Whether descriptor `fd` of a process refers to `file`. */
static bool has_open(pid_t pid, long fd, const struct stat *file) {
  kiln__path path;
  struct stat info;
  kiln__format(path, "/proc/%d/fd/%ld", pid, fd);
  return stat(path, &info) == 0 && info.st_dev == file->st_dev && info.st_ino == file->st_ino;
}

/* make closes its pipe for a recipe that is not marked "+". The descriptor numbers may then mean
 * anything, even a pipe of the host's own. make's pipe was inherited, so the host's parent must
 * have it too. `host` is the process's number in /proc. */
static bool find_pipe(const char *numbers, pid_t host, kiln__path path) {
  char *comma;
  struct stat info;
  long read_end = strtol(numbers, &comma, 10);
  if (*comma != ',') return false;
  long write_end = strtol(comma + 1, NULL, 10);
  kiln__format(path, "/proc/%d/fd/%ld", host, read_end);
  if (stat(path, &info) != 0) return false;
  return has_open(host, write_end, &info) && has_open(kiln__procfs_parent(host), write_end, &info);
}

/* Returns the value of the option's last occurrence, which is the one that counts, or NULL. */
static const char *option_value(const char *makeflags) {
  const char *value = NULL;
  for (const char *at = strstr(makeflags, OPTION); at; at = strstr(value, OPTION))
    value = at + strlen(OPTION);
  return value;
}

static bool find_server(const char *makeflags, pid_t host, kiln__path path) {
  const char *value = makeflags ? option_value(makeflags) : NULL;
  if (!value) return false;
  if (!kiln__starts(value, FIFO)) return find_pipe(value, kiln__procfs_number(host), path);
  value += strlen(FIFO);
  kiln__format(path, "%.*s", (int)strcspn(value, " "), value);
  return true;
}

kiln__jobserver kiln__jobserver_join(const char *makeflags, pid_t host) {
  kiln__path path;
  struct stat info;
  if (!find_server(makeflags, host, path) || stat(path, &info) != 0 || !S_ISFIFO(info.st_mode))
    return (kiln__jobserver){.fd = -1};
  /* The pipe is opened afresh, so that O_NONBLOCK does not affect make's own descriptor. */
  return (kiln__jobserver){.fd = open(path, O_RDWR | O_NONBLOCK | O_CLOEXEC)};
}

bool kiln__jobserver_fit(kiln__jobserver *server, size_t jobs) {
  kiln__buffer *tokens = &server->tokens;
  size_t needed = server->fd >= 0 && jobs ? jobs - 1 : 0;
  while (tokens->size > needed) {
    tokens->size--;
    (void)!write(server->fd, &tokens->at[tokens->size], 1);
  }
  while (tokens->size < needed) {
    char *token = kiln__reserve(tokens, 1);
    if (!token || read(server->fd, token, 1) != 1) return false;
    tokens->size++;
  }
  return true;
}
