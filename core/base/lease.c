#include "base/lease.h"

#include "base/network.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>

/* A read lease is refused while anyone can write. Only a file's owner may ask, and a network's
 * server refuses for reasons of its own. If a writer comes while the lease is held, this process is
 * signalled: SIGIO would kill it, but SIGURG is ignored by default. */
kiln__writer kiln__seek_writer(int fd, const char *path) {
  if (fcntl(fd, F_SETSIG, SIGURG) != 0) return KILN__WRITER_UNKNOWN;
  if (fcntl(fd, F_SETLEASE, F_RDLCK) != 0)
    return errno == EAGAIN && !kiln__is_on_network(path) ? KILN__WRITER : KILN__WRITER_UNKNOWN;
  fcntl(fd, F_SETLEASE, F_UNLCK); /* A child that was forked meanwhile would keep it. */
  return KILN__NO_WRITER;
}
