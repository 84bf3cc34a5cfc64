/* Locks ranges of a file. A lock belongs to the open file description, as with F_OFD_SETLK. Older
 * releases of gVisor have only locks that belong to the process, and those are used there. So a
 * caller must not pass the descriptor on, and must not rely on its own locks to exclude it. */
#pragma once

#include <fcntl.h>
#include <stdbool.h>

/* Takes, changes or releases a lock without waiting. It fails with EAGAIN or EACCES if another
 * holder is in the way. */
bool kiln__set_lock(int fd, struct flock range);
/* Replaces `range` with a lock that is in its way, or sets its type to F_UNLCK. Returns false if
 * that cannot be known. */
bool kiln__get_lock(int fd, struct flock *range);
