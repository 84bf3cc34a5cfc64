/* A preloaded library that appends each name given to getenv to the file LOG, which is a macro.
 * Allocators read variables too, so it calls nothing that allocates. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#ifndef LOG
#define LOG "getenv.log"
#endif

char *getenv(const char *name) {
  int error = errno;
  size_t size = strlen(name);
  int log = open(LOG, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
  if (writev(log, (struct iovec[]){{(char *)name, size}, {"\n", 1}}, 2) < 0) abort();
  close(log);
  errno = error;
  for (char **each = environ; each && *each; each++)
    if (strncmp(*each, name, size) == 0 && (*each)[size] == '=') return *each + size + 1;
  return NULL;
}

char *secure_getenv(const char *name) {
  return getenv(name);
}
