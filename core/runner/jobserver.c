/* Finds make's jobserver, which MAKEFLAGS names as --jobserver-auth=fifo:PATH since make 4.4, and
 * as --jobserver-auth=READ_FD,WRITE_FD before that. Before 4.2 the option was --jobserver-fds. */
#include "runner/jobserver.h"

#include "base/procfs.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

static const char OPTION[] = "--jobserver-";
static const char FIFO[] = "fifo:";

/* Returns the value of the option's last occurrence, which is the one that counts, or "". */
static const char *option_value(const char *makeflags) {
  const char *value = "";
  for (const char *at = strstr(makeflags, OPTION); at; at = strstr(at, OPTION)) {
    at += strlen(OPTION);
    if (kiln__starts(at, "auth=") || kiln__starts(at, "fds=")) value = strchr(at, '=') + 1;
  }
  return value;
}

void kiln__jobserver_find(const char *makeflags, kiln__jobserver_address *address) {
  char *comma;
  const char *value = option_value(makeflags ? makeflags : "");
  const char *fifo = kiln__starts(value, FIFO) ? value + strlen(FIFO) : "";
  kiln__format(address->fifo, "%.*s", (int)strcspn(fifo, " "), fifo);
  long read_end = strtol(value, &comma, 10);
  address->read_end = *comma == ',' ? read_end : -1;
  address->write_end = *comma == ',' ? strtol(comma + 1, NULL, 10) : -1;
}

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
static bool find_pipe(const kiln__jobserver_address *address, pid_t host, kiln__path path) {
  struct stat info;
  kiln__format(path, "/proc/%d/fd/%ld", host, address->read_end);
  return stat(path, &info) == 0 && has_open(host, address->write_end, &info) &&
         has_open(kiln__procfs_parent(host), address->write_end, &info);
}

kiln__jobserver kiln__jobserver_join(const char *makeflags, pid_t host) {
  kiln__jobserver_address address;
  kiln__path inherited;
  struct stat info;
  kiln__jobserver_find(makeflags, &address);
  bool has_pipe =
      address.read_end >= 0 && find_pipe(&address, kiln__procfs_number(host), inherited);
  const char *path = has_pipe ? inherited : address.fifo;
  if (stat(path, &info) != 0 || !S_ISFIFO(info.st_mode)) return (kiln__jobserver){.fd = -1};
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
