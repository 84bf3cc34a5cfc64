/* Reads and writes the tar files that bundles are stored in, through libarchive.
 *
 * This is a library of its own, lib/kiln/tar.so, so that only a process that opens a bundle needs
 * libarchive. lua/kiln/bundle/tar.lua calls it through the FFI, and repeats these declarations. The
 * library uses nothing of Lua's C API, because it is loaded into hosts that may export another
 * Lua, to which such calls would bind. */
#pragma once

#include "kiln.h"

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

/* A reader or a writer. After its first failure it does nothing, and keeps the reason. */
typedef struct kiln__tar kiln__tar;

typedef struct {
  const char *name; /* valid until the next call on the reader */
  int64_t offset;   /* where the member's content starts in the tar file */
  int64_t size;
  bool is_file; /* false for a link, a device or a pipe */
} kiln__tar_member;

/* These two return NULL only if memory runs out. */
KILN_API kiln__tar *kiln__tar_open(FILE *file);
KILN_API kiln__tar *kiln__tar_create(const char *path);
KILN_API void kiln__tar_free(kiln__tar *tar);
/* Returns why a reader or a writer has failed, or NULL if it has not. */
KILN_API const char *kiln__tar_error(const kiln__tar *tar);

/* Finds the next member that is not a folder. Returns false at the end, and on failure. */
KILN_API bool kiln__tar_next(kiln__tar *reader, kiln__tar_member *member);
/* Reads a member's content, and returns how many bytes it got. The file's position does not move,
 * because forks of the host share it. */
KILN_API size_t kiln__tar_read(FILE *file, int64_t offset, char *buffer, size_t size);

KILN_API bool kiln__tar_add(kiln__tar *writer, const char *name, const char *content, size_t size);
KILN_API bool kiln__tar_finish(kiln__tar *writer);
