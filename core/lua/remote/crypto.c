/* SHA-256, HMAC and zstd for the blobs of a remote cache. The local store uses a faster hash, but
 * Bazel's protocol names blobs by SHA-256, and a signature must resist forgery. */
#include "lua/remote/remote.h"

#define OPENSSL_SUPPRESS_DEPRECATED
#include <openssl/hmac.h>
#include <openssl/sha.h>
#include <zstd.h>

/* A SHA-256 is held as two of kiln's digests, so that kiln__to_hex can format it. */
enum { HALVES = SHA256_DIGEST_LENGTH / sizeof(kiln__digest) };

static int push_hex(lua_State *L, const kiln__digest halves[HALVES]) {
  kiln__hex first, second;
  lua_pushfstring(L, "%s%s", kiln__to_hex(first, halves[0]), kiln__to_hex(second, halves[1]));
  return 1;
}

/* OpenSSL 3's newer functions first load its providers, which would slow each remote hit of
 * kiln-cc by a few milliseconds. */
static int sha256(lua_State *L) {
  kiln__digest digest[HALVES];
  kiln__bytes bytes = kiln__check_bytes(L, 1);
  SHA256_CTX state;
  if (!SHA256_Init(&state) || !SHA256_Update(&state, bytes.at, bytes.size) ||
      !SHA256_Final((unsigned char *)digest, &state))
    return luaL_error(L, "OpenSSL has no SHA-256");
  return push_hex(L, digest);
}

static int sign(lua_State *L) {
  kiln__digest digest[HALVES];
  kiln__bytes secret = kiln__check_bytes(L, 1);
  kiln__bytes bytes = kiln__check_bytes(L, 2);
  if (!HMAC(EVP_sha256(), secret.at, (int)secret.size, (const unsigned char *)bytes.at, bytes.size,
            (unsigned char *)digest, NULL))
    return luaL_error(L, "OpenSSL has no HMAC");
  return push_hex(L, digest);
}

static int compress(lua_State *L) {
  kiln__bytes bytes = kiln__check_bytes(L, 1);
  kiln__buffer out = {0};
  size_t room = ZSTD_compressBound(bytes.size);
  char *at = kiln__reserve(&out, room);
  out.size = at ? ZSTD_compress(at, room, bytes.at, bytes.size, ZSTD_CLEVEL_DEFAULT) : 0;
  out.failed |= ZSTD_isError(out.size);
  kiln__push_buffer(L, &out);
  return 1;
}

/* The stated size is checked before any memory is allocated. A failure returns no value. */
static int decompress(lua_State *L) {
  kiln__bytes bytes = kiln__check_bytes(L, 1);
  size_t limit = (size_t)luaL_checknumber(L, 2);
  kiln__buffer out = {0};
  unsigned long long size = ZSTD_getFrameContentSize(bytes.at, bytes.size);
  if (size > limit) return 0;
  char *at = kiln__reserve(&out, size + 1);
  bool ok = at && ZSTD_decompress(at, size, bytes.at, bytes.size) == size;
  if (ok) out.size = size;
  kiln__push_buffer(L, &out);
  return ok ? 1 : 0;
}

const luaL_Reg kiln__CRYPTO_FUNCTIONS[] = {
    {"sha256", sha256},         {"sign", sign}, {"compress", compress},
    {"decompress", decompress}, {NULL, NULL},
};
