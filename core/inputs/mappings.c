#include "inputs/mappings.h"

#include "base/network.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <signal.h>
#include <unistd.h>

typedef enum { NO_WRITER, WRITER, UNKNOWN } finding;

bool kiln__is_in_memory(const kiln__mount *mount) {
  return mount->type == TMPFS_MAGIC || mount->type == RAMFS_MAGIC || mount->type == HUGETLBFS_MAGIC;
}

/* A read lease is refused while anyone can write. Only a file's owner may ask, and a network's
 * server refuses for reasons of its own. If a writer comes while the lease is held, this process is
 * signalled: SIGIO would kill it, but SIGURG is ignored by default. */
static finding seek_writer(int fd, const char *path) {
  if (fcntl(fd, F_SETSIG, SIGURG) != 0) return UNKNOWN;
  if (fcntl(fd, F_SETLEASE, F_RDLCK) != 0)
    return errno == EAGAIN && !kiln__is_on_network(path) ? WRITER : UNKNOWN;
  fcntl(fd, F_SETLEASE, F_UNLCK); /* A child that was forked meanwhile would keep it. */
  return NO_WRITER;
}

/* Writing a page back makes it clean, and costs nothing if it already is. A mapping on an overlay
 * is of the file beneath, which a lease does not see, and which only fdatasync reaches. */
bool kiln__expose_writes(const kiln__mount *mount, const char *path) {
  int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOFOLLOW);
  if (fd < 0) return false;
  finding found = seek_writer(fd, path);
  if (mount->type == OVERLAYFS_SUPER_MAGIC)
    fdatasync(fd);
  else if (found != NO_WRITER)
    sync_file_range(fd, 0, 0, SYNC_FILE_RANGE_WRITE_AND_WAIT);
  close(fd);
  return found == WRITER;
}
