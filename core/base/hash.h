/* Computes the digests that serve as cache keys and that identify the content of files and folders.
 * A digest is 128 bits of XXH3, which is fast enough to run on every cache hit. It guards against
 * accident, not against attack.
 *
 * Digests are stored, so their definitions must not change. Each kind has its own seed:
 *
 *   bytes, plain file  seed 0, over the content
 *   executable file    seed 1, over the content
 *   symbolic link      seed 2, over the target
 *   folder's names     seed 3, over each name in byte order, as a wire text
 *   folder's tree      seed 4, over each name and then its tree's digest, as wire texts
 *
 * The seeds keep a file from passing for a folder or a link with the same bytes. */
#pragma once

#include "base/wire.h"

#include <sys/stat.h>

typedef struct {
  unsigned char bytes[16];
} kiln__digest;

enum { KILN__HEX_DIGITS = 2 * sizeof(kiln__digest) };

typedef char kiln__hex[KILN__HEX_DIGITS + 1];

/* Returns a short hash, for hash tables, checksums and stat hashes. */
uint64_t kiln__hash64(const void *data, size_t size);
kiln__digest kiln__hash(kiln__bytes bytes);
/* Hashes several pieces as if they had been joined. */
kiln__digest kiln__hash_joined(const kiln__bytes *pieces, size_t count);
/* Hashes a regular file's content and whether it is executable. It does not follow a link. */
bool kiln__hash_file(const char *path, kiln__digest *digest);
/* Makes the hashing of a huge file fail with ECANCELED from now on, in every thread of this
 * process. A timeout can then end a job that is busy hashing. */
void kiln__abandon_long_hashes(void);
/* Hashes the names in a folder. */
bool kiln__hash_names(const char *folder, kiln__digest *digest);
/* Hashes whatever is at `path`: a file, a link's target, or a folder and everything below it. */
bool kiln__hash_tree(const char *path, kiln__digest *digest);
/* Returns a random digest, which equals no other. */
kiln__digest kiln__unique(void);

char *kiln__to_hex(kiln__hex hex, kiln__digest digest);
/* Whether `text` starts with exactly as many hexadecimal digits as a digest has. */
bool kiln__starts_with_digest(const char *text);
/* Reads a digest from the start of `text`. */
bool kiln__from_hex(const char *text, kiln__digest *digest);

static inline bool kiln__same(kiln__digest a, kiln__digest b) {
  return memcmp(&a, &b, sizeof a) == 0;
}

/* Borrows a digest's 16 bytes. */
static inline kiln__bytes kiln__raw(const kiln__digest *digest) {
  return (kiln__bytes){(const char *)digest, sizeof *digest};
}

static inline void kiln__put_digest(kiln__buffer *out, kiln__digest digest) {
  kiln__put_bytes(out, kiln__raw(&digest));
}

static inline kiln__digest kiln__take_digest(kiln__reader *in) {
  kiln__digest digest;
  kiln__take_fixed(in, &digest, sizeof digest);
  return digest;
}
