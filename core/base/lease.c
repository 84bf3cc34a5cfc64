/* Takes a read lease and releases it at once. */
#include "base/lease.h"

#include "base/network.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>

/* A writer that arrives while the lease is held makes the kernel signal this process. The default
 * signal, SIGIO, would kill it, but SIGURG is ignored. A refusal on a network file system proves
 * nothing, because the server refuses leases for reasons of its own. */
kiln__writer kiln__find_writer(int fd, const char *path) {
  if (fcntl(fd, F_SETSIG, SIGURG) != 0) return KILN__WRITER_UNKNOWN;
  if (fcntl(fd, F_SETLEASE, F_RDLCK) != 0)
    return errno == EAGAIN && !kiln__is_on_network(path) ? KILN__WRITER : KILN__WRITER_UNKNOWN;
  fcntl(fd, F_SETLEASE, F_UNLCK); /* Closing is not enough if a child was forked meanwhile. */
  return KILN__NO_WRITER;
}
