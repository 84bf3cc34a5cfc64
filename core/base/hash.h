/* XXH3 digests of bytes, files and folders. They guard against accident, not against attack. */
#pragma once

#include "base/wire.h"

#include <sys/stat.h>

typedef struct {
  unsigned char bytes[16];
} kiln__digest;

enum { KILN__HEX_DIGITS = 2 * sizeof(kiln__digest) };

typedef char kiln__hex[KILN__HEX_DIGITS + 1];

uint64_t kiln__hash64(const void *data, size_t size);
kiln__digest kiln__hash(kiln__bytes bytes);
/* Covers a regular file's content and whether it is executable. */
bool kiln__hash_file(const char *path, kiln__digest *digest);
/* From now on, hashing a huge file fails with ECANCELED, in any thread of this process. */
void kiln__abandon_long_hashes(void);
/* Covers the names in a folder. */
bool kiln__hash_names(const char *folder, kiln__digest *digest);
/* Covers a file as above, a link's target, or a folder's names and all below them. */
bool kiln__hash_tree(const char *path, kiln__digest *digest);
/* A digest that nothing else has. */
kiln__digest kiln__unique(void);

char *kiln__to_hex(kiln__hex hex, kiln__digest digest);
/* Whether `text` starts with exactly as many hexadecimal digits as a digest has. */
bool kiln__starts_with_digest(const char *text);
/* Reads a digest from the start of `text`. */
bool kiln__from_hex(const char *text, kiln__digest *digest);

static inline bool kiln__same(kiln__digest a, kiln__digest b) {
  return memcmp(&a, &b, sizeof a) == 0;
}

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
