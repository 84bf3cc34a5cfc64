/* Asks the kernel whether a file is open or mapped for writing. */
#pragma once

typedef enum { KILN__NO_WRITER, KILN__WRITER, KILN__WRITER_UNKNOWN } kiln__writer;

/* `fd` is the file at `path`, opened only for reading. */
kiln__writer kiln__seek_writer(int fd, const char *path);
