/* Digests, signatures and compression for what crosses machines. */
#include "lua/remote/remote.h"

#include <openssl/hmac.h>
#include <openssl/sha.h>
#include <zstd.h>

enum { HALVES = SHA256_DIGEST_LENGTH / sizeof(kiln__digest) };

static int push_hex(lua_State *L, const kiln__digest halves[HALVES]) {
  kiln__hex first, second;
  lua_pushfstring(L, "%s%s", kiln__to_hex(first, halves[0]), kiln__to_hex(second, halves[1]));
  return 1;
}

static int sha256(lua_State *L) {
  kiln__digest digest[HALVES];
  kiln__bytes bytes = kiln__check_bytes(L, 1);
  if (!SHA256((const unsigned char *)bytes.at, bytes.size, (unsigned char *)digest))
    return luaL_error(L, "OpenSSL has no SHA-256");
  return push_hex(L, digest);
}

static int sign(lua_State *L) {
  kiln__digest digest[HALVES];
  kiln__bytes secret = kiln__check_bytes(L, 1), bytes = kiln__check_bytes(L, 2);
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

static int decompress(lua_State *L) {
  kiln__bytes bytes = kiln__check_bytes(L, 1);
  size_t limit = (size_t)luaL_checknumber(L, 2);
  kiln__buffer out = {0};
  unsigned long long size = ZSTD_getFrameContentSize(bytes.at, bytes.size);
  char *at = size <= limit ? kiln__reserve(&out, size + 1) : NULL;
  bool ok = at && ZSTD_decompress(at, size, bytes.at, bytes.size) == size;
  out.size = ok ? size : 0;
  kiln__push_buffer(L, &out);
  return ok;
}

const luaL_Reg kiln__SEAL_FUNCTIONS[] = {
    {"sha256", sha256},         {"sign", sign}, {"compress", compress},
    {"decompress", decompress}, {NULL, NULL},
};
