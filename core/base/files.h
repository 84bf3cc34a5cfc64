/* Files, folders and paths. Functions that return false leave the reason in errno. */
#pragma once

#include "base/buffer.h"

#include <dirent.h>
#include <limits.h>
#include <stdatomic.h>
#include <sys/stat.h>
#include <sys/types.h>

typedef char kiln__path[PATH_MAX];

/* Formats a path. One that does not fit becomes "", which names no file. */
char *kiln__format(kiln__path path, const char *format, ...) __attribute__((format(printf, 2, 3)));
char *kiln__join(kiln__path path, const char *folder, const char *name);
/* The folder part of an absolute path: "" for what is directly in the root. */
kiln__bytes kiln__parent(const char *path);
/* Whether `path` is `folder` or lies below it. */
bool kiln__within(const char *path, const char *folder);
bool kiln__read_link(const char *link, kiln__path target);

/* Moves a descriptor above 0, 1 and 2, so that a host that closed those never prints into it. */
int kiln__lift(int fd);
bool kiln__read_all(int fd, kiln__buffer *out);
bool kiln__read_file(const char *path, kiln__buffer *out);
bool kiln__write_all(int fd, kiln__bytes bytes);
bool kiln__write_file(const char *path, kiln__bytes bytes);

/* Calls `visit` on each name in a folder, in byte order, until it returns false. */
typedef bool kiln__visitor(void *context, const char *path, const char *name);
bool kiln__each_in(const char *folder, kiln__visitor *visit, void *context);
/* Makes a folder with exactly this mode, whatever the umask. A name that exists is no failure. */
bool kiln__make_folder(const char *path, mode_t mode);
/* Opens a file to read and write, and returns its descriptor or -1. A new file gets exactly the
 * read and write bits of `mode`, whatever the umask. */
int kiln__open_or_create(const char *path, mode_t mode);
/* Makes the folders that lead to `path`. */
bool kiln__make_parents(const char *path, mode_t mode);
/* Copies a file or folder, following links, as files that the user may write. A cycle of links
 * fails with ELOOP. */
bool kiln__copy_tree(const char *from, const char *to);
/* The same, but it fails with ECANCELED once another thread has set `interrupted`. */
bool kiln__copy_tree_unless(const atomic_bool *interrupted, const char *from, const char *to);
/* Removes whatever is at `path`, if anything; on failure, as much of it as can be. */
bool kiln__remove_tree(const char *path);
