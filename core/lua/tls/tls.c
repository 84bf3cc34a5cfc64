/* A Lua module over OpenSSL that adds TLS to a connected socket, for the rediss:// remote cache.
 * Nothing in it blocks. lua/kiln/remote/streams.lua documents its objects, and does the waiting.
 *
 *   context = open(options)    The options name PEM files: the `authorities` to trust, and this
 *                              client's `certificate` and `key`. */
#include "lua/bind.h"

#include <errno.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

KILN_API int luaopen_kiln_tls(lua_State *L);

static const char CONTEXT[] = "kiln.TlsContext";
static const char SESSION[] = "kiln.TlsSession";

static SSL *session_of(lua_State *L) {
  SSL *session = *(SSL **)luaL_checkudata(L, 1, SESSION);
  luaL_argcheck(L, session, 1, "it is closed");
  /* An error that is left over would be taken for the next call's. */
  ERR_clear_error();
  errno = 0;
  return session;
}

/* Returns the first of OpenSSL's reasons for a failure, which is the most specific. */
static const char *first_reason(void) {
  const char *reason = ERR_reason_error_string(ERR_peek_error());
  return reason ? reason : "no reason is given";
}

static bool would_block(int error) {
  return error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE;
}

/* Returns nothing to Lua if the connection has ended. Otherwise returns nil, a reason, and whether
 * it was the server's certificate or the protocol that failed. */
static int push_failure(lua_State *L, const SSL *session, int error) {
  if (error != SSL_ERROR_SSL) return 0;
  long result = SSL_get_verify_result(session);
  lua_pushnil(L);
  lua_pushstring(L, result == X509_V_OK ? first_reason() : X509_verify_cert_error_string(result));
  lua_pushstring(L, result == X509_V_OK ? "protocol" : "certificate");
  return 3;
}

static int shake_hands(lua_State *L) {
  SSL *session = session_of(L);
  int error = SSL_get_error(session, SSL_connect(session));
  if (error != SSL_ERROR_NONE && !would_block(error)) return push_failure(L, session, error);
  if (error == SSL_ERROR_NONE)
    lua_pushliteral(L, "done");
  else
    lua_pushstring(L, error == SSL_ERROR_WANT_WRITE ? "sending" : "receiving");
  return 1;
}

static int is_certified_for(lua_State *L) {
  const char *host = luaL_checkstring(L, 2);
  STACK_OF(X509) *chain = SSL_get0_verified_chain(session_of(L));
  X509 *certificate = chain ? sk_X509_value(chain, 0) : NULL;
  if (!certificate) return 0;
  int match = X509_check_ip_asc(certificate, host, 0);
  /* The result is negative if the host is not an IP address. */
  if (match < 0)
    match = X509_check_host(certificate, host, 0, X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS, NULL);
  lua_pushboolean(L, match == 1);
  return 1;
}

static int send_some(lua_State *L) {
  kiln__bytes bytes = kiln__check_bytes(L, 2);
  size_t start = (size_t)luaL_checknumber(L, 3);
  luaL_argcheck(L, start < bytes.size, 3, "nothing is left to send");
  SSL *session = session_of(L);
  size_t size = 0;
  if (!SSL_write_ex(session, bytes.at + start, bytes.size - start, &size)) {
    int error = SSL_get_error(session, 0);
    if (!would_block(error)) return push_failure(L, session, error);
  }
  lua_pushnumber(L, (double)size);
  return 1;
}

/* The chunk has room for a whole record, so OpenSSL keeps back nothing that poll would miss. */
static int receive_some(lua_State *L) {
  char chunk[SSL3_RT_MAX_PLAIN_LENGTH];
  SSL *session = session_of(L);
  size_t size = 0;
  if (!SSL_read_ex(session, chunk, sizeof chunk, &size)) {
    int error = SSL_get_error(session, 0);
    if (!would_block(error)) return push_failure(L, session, error);
  }
  lua_pushlstring(L, chunk, size);
  return 1;
}

static int close_session(lua_State *L) {
  SSL **session = luaL_checkudata(L, 1, SESSION);
  SSL_free(*session);
  *session = NULL;
  return 0;
}

static int start_session(lua_State *L) {
  SSL_CTX *context = *(SSL_CTX **)luaL_checkudata(L, 1, CONTEXT);
  int descriptor = luaL_checkint(L, 2);
  const char *name = luaL_optstring(L, 3, NULL);
  SSL **session = kiln__new_object(L, SESSION, sizeof(SSL *));
  *session = SSL_new(context);
  bool ok = *session && SSL_set_fd(*session, descriptor) &&
            (!name || SSL_set_tlsext_host_name(*session, name));
  return ok ? 1 : luaL_error(L, "OpenSSL cannot start (%s)", first_reason());
}

static int close_context(lua_State *L) {
  SSL_CTX_free(*(SSL_CTX **)luaL_checkudata(L, 1, CONTEXT));
  return 0;
}

/* Returns the name of the option whose file cannot be used, or NULL. */
static const char *load_files(lua_State *L, SSL_CTX *context) {
  const char *authorities = kiln__string_field(L, 1, "authorities", NULL);
  const char *certificate = kiln__string_field(L, 1, "certificate", NULL);
  const char *key = kiln__string_field(L, 1, "key", NULL);
  if (authorities ? !SSL_CTX_load_verify_locations(context, authorities, NULL)
                  : !SSL_CTX_set_default_verify_paths(context))
    return "authorities";
  if (!certificate) return NULL;
  if (!SSL_CTX_use_certificate_chain_file(context, certificate)) return "certificate";
  /* Without a passphrase, OpenSSL would ask at the terminal for that of an encrypted key. */
  SSL_CTX_set_default_passwd_cb_userdata(context, "");
  bool has_key = SSL_CTX_use_PrivateKey_file(context, key ? key : certificate, SSL_FILETYPE_PEM) &&
                 SSL_CTX_check_private_key(context);
  return has_key ? NULL : "key";
}

static int open_context(lua_State *L) {
  SSL_CTX **context = kiln__new_object(L, CONTEXT, sizeof(SSL_CTX *));
  *context = SSL_CTX_new(TLS_client_method());
  if (!*context) return luaL_error(L, "OpenSSL cannot start (%s)", first_reason());
  if (SSL_CTX_get_min_proto_version(*context) < TLS1_2_VERSION)
    SSL_CTX_set_min_proto_version(*context, TLS1_2_VERSION);
  SSL_CTX_set_verify(*context, SSL_VERIFY_PEER, NULL);
  /* As in libcurl, a trusted certificate need not be a root. */
  X509_VERIFY_PARAM_set_flags(SSL_CTX_get0_param(*context), X509_V_FLAG_PARTIAL_CHAIN);
  SSL_CTX_set_mode(*context, SSL_MODE_ENABLE_PARTIAL_WRITE);
  /* A reply gives its own length, so one that is cut short is noticed without TLS's help. */
  SSL_CTX_set_options(*context, SSL_OP_NO_RENEGOTIATION | SSL_OP_IGNORE_UNEXPECTED_EOF);
  ERR_clear_error();
  const char *culprit = load_files(L, *context);
  if (!culprit) return 1;
  lua_pushnil(L);
  lua_pushstring(L, first_reason());
  lua_pushstring(L, culprit);
  return 3;
}

int luaopen_kiln_tls(lua_State *L) {
  static const luaL_Reg CONTEXT_METHODS[] = {
      {"start", start_session}, {"__gc", close_context}, {NULL, NULL}};
  static const luaL_Reg SESSION_METHODS[] = {
      {"shake_hands", shake_hands},
      {"is_certified_for", is_certified_for},
      {"send", send_some},
      {"receive", receive_some},
      {"close", close_session},
      {"__gc", close_session},
      {NULL, NULL},
  };
  kiln__define_class(L, CONTEXT, CONTEXT_METHODS);
  kiln__define_class(L, SESSION, SESSION_METHODS);
  lua_pushcfunction(L, open_context);
  return 1;
}
