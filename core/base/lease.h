/* Finds out whether any process has a file open or mapped for writing. The kernel refuses a read
 * lease (F_SETLEASE) on such a file, so asking for a lease answers the question. */
#pragma once

typedef enum { KILN__NO_WRITER, KILN__WRITER, KILN__WRITER_UNKNOWN } kiln__writer;

/* `fd` must be the file at `path`, opened only for reading. The answer is KILN__WRITER_UNKNOWN for
 * another user's file, and where leases do not work. */
kiln__writer kiln__find_writer(int fd, const char *path);
