/* Tries the locks of open file descriptions, and falls back on those of processes. A kernel that
 * does not know a command of fcntl answers EINVAL. */
#include "base/locks.h"

#include <errno.h>

bool kiln__set_lock(int fd, struct flock range) {
  if (fcntl(fd, F_OFD_SETLK, &range) == 0) return true;
  return errno == EINVAL && fcntl(fd, F_SETLK, &range) == 0;
}

bool kiln__get_lock(int fd, struct flock *range) {
  if (fcntl(fd, F_OFD_GETLK, range) == 0) return true;
  return errno == EINVAL && fcntl(fd, F_GETLK, range) == 0;
}
