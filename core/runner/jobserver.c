#include "runner/jobserver.h"

#include "base/procfs.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

static const char OPTION[] = "--jobserver-auth=", FIFO[] = "fifo:";

static bool has_open(pid_t pid, long fd, const struct stat *file) {
  kiln__path path;
  struct stat info;
  return stat(kiln__format(path, "/proc/%d/fd/%ld", pid, fd), &info) == 0 &&
         info.st_dev == file->st_dev && info.st_ino == file->st_ino;
}

/* make closes its pipe for recipes not marked "+", and the numbers may since mean anything, even a
 * pipe of the host's own. make's was handed down, so the host's parent has it too. Processes go by
 * their numbers in /proc. */
static bool find_pipe(const char *numbers, pid_t host, kiln__path path) {
  char *comma;
  struct stat info;
  long read_end = strtol(numbers, &comma, 10);
  if (*comma != ',') return false;
  long write_end = strtol(comma + 1, NULL, 10);
  return stat(kiln__format(path, "/proc/%d/fd/%ld", host, read_end), &info) == 0 &&
         has_open(host, write_end, &info) && has_open(kiln__procfs_parent(host), write_end, &info);
}

static bool find_server(const char *makeflags, pid_t host, kiln__path path) {
  const char *value = NULL;
  for (const char *at = makeflags; at && (at = strstr(at, OPTION));) value = at += strlen(OPTION);
  if (!value) return false;
  if (!kiln__starts(value, FIFO)) return find_pipe(value, kiln__procfs_number(host), path);
  value += strlen(FIFO);
  kiln__format(path, "%.*s", (int)strcspn(value, " "), value);
  return true;
}

kiln__jobserver kiln__jobserver_join(const char *makeflags, pid_t host) {
  kiln__path path;
  struct stat info;
  bool found =
      find_server(makeflags, host, path) && stat(path, &info) == 0 && S_ISFIFO(info.st_mode);
  /* Opening it afresh keeps O_NONBLOCK from make's own descriptor. */
  return (kiln__jobserver){.fd = found ? open(path, O_RDWR | O_NONBLOCK | O_CLOEXEC) : -1};
}

bool kiln__jobserver_fit(kiln__jobserver *server, size_t jobs) {
  kiln__buffer *tokens = &server->tokens;
  size_t needed = server->fd >= 0 && jobs ? jobs - 1 : 0;
  while (tokens->size > needed) (void)!write(server->fd, &tokens->at[--tokens->size], 1);
  for (char *token; tokens->size < needed; tokens->size++)
    if (!(token = kiln__reserve(tokens, 1)) || read(server->fd, token, 1) != 1) return false;
  return true;
}
