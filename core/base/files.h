/* Builds paths, and reads, writes, copies and removes files and folders. A function that fails
 * returns false and leaves the reason in errno.
 *
 * Paths are fixed arrays, so building one never allocates. A path that does not fit becomes "",
 * which names no file. The system call that uses it then fails, and the caller needs no check of
 * its own. */
#pragma once

#include "base/buffer.h"

#include <dirent.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/stat.h>
#include <sys/types.h>

typedef char kiln__path[PATH_MAX];

/* Formats `path` as printf would, and returns it. */
char *kiln__format(kiln__path path, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Sets `path` to "folder/name", and returns it. This is much faster than kiln__format. */
char *kiln__join(kiln__path path, const char *folder, const char *name);
/* Returns the folder part of an absolute path, which is "" for a name directly under "/". */
kiln__bytes kiln__parent(const char *path);
/* Whether `path` is `folder` or lies below it. Only the text is compared. */
bool kiln__within(const char *path, const char *folder);
/* Reads a symbolic link. On failure `target` is "". */
bool kiln__read_link(const char *link, kiln__path target);

/* Moves a descriptor above 0, 1 and 2, and returns its new number. A host that has closed its
 * standard streams could otherwise print into one of kiln's files. */
int kiln__lift(int fd);
/* These two append to `out`. */
bool kiln__read_all(int fd, kiln__buffer *out);
bool kiln__read_file(const char *path, kiln__buffer *out);
/* Maps a file to be read, with any more `flags` for mmap. The result is empty on failure. */
kiln__bytes kiln__map_file(const char *path, int flags);
/* A visitor gets a line without its newline, which lasts until the last line has been visited. It
 * returns false to stop. */
typedef bool kiln__line_visitor(void *context, char *line);
/* Calls `visit` on each line of a file. Returns false if the file cannot be read. */
bool kiln__each_line(const char *path, kiln__line_visitor *visit, void *context);
/* Whether this process's limit allows a file of this size. A write past the limit raises SIGXFSZ,
 * which would kill a host. */
bool kiln__is_size_allowed(uint64_t size);
bool kiln__write_all(int fd, kiln__bytes bytes);
bool kiln__write_file(const char *path, kiln__bytes bytes);

/* A visitor gets a name in a folder and its whole path. It returns false to stop the listing. */
typedef bool kiln__visitor(void *context, const char *path, const char *name);
/* Calls `visit` on each name in a folder, in byte order. Returns false if the folder cannot be read
 * or if `visit` stops early. */
bool kiln__each_in(const char *folder, kiln__visitor *visit, void *context);
/* Returns the umask. No other thread may be creating a file. */
mode_t kiln__umask(void);
/* Makes a folder with exactly this mode, whatever the umask. A name that exists is no failure. */
bool kiln__make_folder(const char *path, mode_t mode);
/* Opens a file to read and write, and returns its descriptor or -1. A new file gets exactly the
 * read and write bits of `mode`, whatever the umask. */
int kiln__open_or_create(const char *path, mode_t mode);
/* Makes the folders that lead to `path`. */
bool kiln__make_parents(const char *path, mode_t mode);
/* Copies a file or folder, following links. The copies are writable by the user. A cycle of links
 * fails with ELOOP. */
bool kiln__copy_tree(const char *from, const char *to);
/* Copies as kiln__copy_tree does, but fails with ECANCELED once another thread has set
 * `interrupted`. */
bool kiln__copy_tree_unless(const atomic_bool *interrupted, const char *from, const char *to);
/* Removes whatever is at `path`, and succeeds if nothing is there. On failure it still removes as
 * much as it can. */
bool kiln__remove_tree(const char *path);
/* Removes all that is in a folder. It fails on a link, which could lead to the user's own files. */
bool kiln__empty_folder(const char *path);
