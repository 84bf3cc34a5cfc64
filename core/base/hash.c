/* Computes the digests that hash.h defines, with xxHash compiled inline. */
#include "base/hash.h"

#include "base/clock.h"
#include "base/files.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/random.h>
#include <unistd.h>

#ifndef __clang_analyzer__
#define XXH_INLINE_ALL
#endif
#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>

/* These seeds are part of every stored digest. */
enum { PLAIN, EXECUTABLE, LINK, NAMES, TREE };

enum { READ_ATTEMPTS = 2, LONG_HASH_BYTES = 256 << 20 };

static const char DIGITS[] = "0123456789abcdef";

/* xxHash's canonical form is big-endian, so a digest is the same on every machine. */
static kiln__digest to_digest(XXH128_hash_t hash) {
  XXH128_canonical_t bytes;
  kiln__digest digest;
  XXH128_canonicalFromHash(&bytes, hash);
  memcpy(&digest, &bytes, sizeof digest);
  return digest;
}

static kiln__digest hash_with_seed(XXH64_hash_t seed, kiln__bytes bytes) {
  return to_digest(XXH3_128bits_withSeed(bytes.at, bytes.size, seed));
}

uint64_t kiln__hash64(const void *data, size_t size) {
  return XXH3_64bits(data, size);
}

kiln__digest kiln__hash(kiln__bytes bytes) {
  return hash_with_seed(PLAIN, bytes);
}

kiln__digest kiln__hash_joined(const kiln__bytes *pieces, size_t count) {
  XXH3_state_t state;
  XXH3_INITSTATE(&state);
  XXH3_128bits_reset_withSeed(&state, PLAIN);
  for (size_t i = 0; i < count; i++) XXH3_128bits_update(&state, pieces[i].at, pieces[i].size);
  return to_digest(XXH3_128bits_digest(&state));
}

static atomic_bool is_out_of_time;

void kiln__abandon_long_hashes(void) {
  is_out_of_time = true;
}

/* The file is read and not mapped, because a file that shrinks under a mapping kills its reader. */
static bool hash_open_file(int fd, const struct stat *info, kiln__digest *digest) {
  char chunk[1 << 15];
  XXH3_state_t state;
  XXH3_INITSTATE(&state);
  XXH3_128bits_reset_withSeed(&state, info->st_mode & 0111 ? EXECUTABLE : PLAIN);
  for (off_t left = info->st_size; left > 0;) {
    if (left > LONG_HASH_BYTES && is_out_of_time) {
      errno = ECANCELED;
      return false;
    }
    ssize_t size = TEMP_FAILURE_RETRY(read(fd, chunk, sizeof chunk));
    if (size <= 0) return false;
    XXH3_128bits_update(&state, chunk, (size_t)size);
    left -= size;
  }
  *digest = to_digest(XXH3_128bits_digest(&state));
  return true;
}

bool kiln__hash_file(const char *path, kiln__digest *digest) {
  int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOFOLLOW);
  if (fd < 0) return false;
  struct stat info;
  bool ok = fstat(fd, &info) == 0 && S_ISREG(info.st_mode) && hash_open_file(fd, &info, digest);
  close(fd);
  return ok;
}

static bool add_name(void *summary, const char *path, const char *name) {
  (void)path;
  kiln__put_text(summary, name);
  return true;
}

static bool hash_tree(const char *path, kiln__digest *digest);

static bool add_tree(void *summary, const char *path, const char *name) {
  kiln__digest digest;
  if (!hash_tree(path, &digest)) return false;
  kiln__put_text(summary, name);
  kiln__put_digest(summary, digest);
  return true;
}

static bool hash_folder(const char *folder, XXH64_hash_t seed, kiln__digest *digest) {
  kiln__buffer summary = {0};
  bool ok = kiln__each_in(folder, seed == NAMES ? add_name : add_tree, &summary) && !summary.failed;
  *digest = hash_with_seed(seed, kiln__view(&summary));
  kiln__buffer_free(&summary);
  return ok;
}

bool kiln__hash_names(const char *folder, kiln__digest *digest) {
  return hash_folder(folder, NAMES, digest);
}

static bool hash_tree(const char *path, kiln__digest *digest) {
  kiln__path target;
  errno = 0;
  if (kiln__hash_file(path, digest)) return true;
  if (errno == ECANCELED) return false;
  if (!kiln__read_link(path, target)) return hash_folder(path, TREE, digest);
  *digest = hash_with_seed(LINK, kiln__text(target));
  return true;
}

/* A file system may fail one read of what was just written. A retry is cheaper than losing the
 * build. */
bool kiln__hash_tree(const char *path, kiln__digest *digest) {
  for (int attempt = 0; attempt < READ_ATTEMPTS; attempt++)
    if (hash_tree(path, digest)) return true;
  return false;
}

kiln__digest kiln__unique(void) {
  /* The time and the process id make up for entropy on a machine that has only just booted. */
  int64_t seed[4] = {kiln__clock(CLOCK_REALTIME), getpid()};
  (void)!getrandom(&seed[2], 2 * sizeof *seed, GRND_NONBLOCK);
  return kiln__hash((kiln__bytes){(const char *)seed, sizeof seed});
}

char *kiln__to_hex(kiln__hex hex, kiln__digest digest) {
  for (size_t i = 0; i < sizeof digest; i++) {
    hex[2 * i] = DIGITS[digest.bytes[i] >> 4];
    hex[2 * i + 1] = DIGITS[digest.bytes[i] & 15];
  }
  hex[2 * sizeof digest] = '\0';
  return hex;
}

bool kiln__starts_with_digest(const char *text) {
  return strspn(text, DIGITS) == KILN__HEX_DIGITS;
}

static int digit_value(char digit) {
  return (int)(strchr(DIGITS, digit) - DIGITS);
}

bool kiln__from_hex(const char *text, kiln__digest *digest) {
  if (strspn(text, DIGITS) < KILN__HEX_DIGITS) return false;
  for (size_t i = 0; i < sizeof *digest; i++)
    digest->bytes[i] =
        (unsigned char)(digit_value(text[2 * i]) << 4 | digit_value(text[2 * i + 1]));
  return true;
}
