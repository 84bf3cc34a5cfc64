#include "pool/jobserver.h"

#include "base/files.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

static const char OPTION[] = "--jobserver-auth=", FIFO[] = "fifo:";

/* make closes its pipe for recipes not marked "+", and the numbers may since mean anything. */
static bool find_pipe(const char *numbers, pid_t host, kiln__path path) {
  char *comma;
  struct stat in, out;
  long read_end = strtol(numbers, &comma, 10);
  if (*comma != ',') return false;
  long write_end = strtol(comma + 1, NULL, 10);
  return stat(kiln__format(path, "/proc/%d/fd/%ld", host, write_end), &out) == 0 &&
         stat(kiln__format(path, "/proc/%d/fd/%ld", host, read_end), &in) == 0 &&
         in.st_dev == out.st_dev && in.st_ino == out.st_ino;
}

static bool find_server(const char *makeflags, pid_t host, kiln__path path) {
  const char *value = NULL;
  for (const char *at = makeflags; at && (at = strstr(at, OPTION));) value = at += strlen(OPTION);
  if (!value) return false;
  if (!kiln__starts(value, FIFO)) return find_pipe(value, host, path);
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
