/* A Lua module over libcurl that makes many HTTP requests at once, for http:// and s3:// caches.
 *
 *   client = open(options)     The options are `user`, `password`, `token`, `authorities` (a file
 *                              of trusted certificates), and `certificate` and `key` (the files of
 *                              the client's own).
 *   ok, reason = client:exchange(requests, seconds, silence, connections)
 *
 * A request has a `method` (GET, HEAD or PUT), a `url`, a list of `headers`, a `limit` on the size
 * of its response, and for a PUT a `body`. If it has a `scope`, such as "aws:amz:REGION:s3", it is
 * signed by AWS's Signature Version 4 with its `key` and `secret`.
 *
 * The exchange sets each request's `status`, `answer`, and `head`, which is the text of the
 * response's headers. If the server hung up on a request, `failure` says how. The exchange fails if
 * it takes more than `seconds`, or if the server is silent for more than `silence`. */
#include "base/clock.h"
#include "lua/bind.h"

#include <curl/curl.h>
#include <unistd.h>

KILN_API int luaopen_kiln_http(lua_State *L);

enum {
  ERROR_PAGE_MAX =
      1 << 16,        /* A response may exceed its limit by this much, to fit an error page. */
  HEAD_MAX = 1 << 18, /* bytes of a response's headers */
  TICK_MILLISECONDS = 50,
  /* libcurl asks before it sends a body of over a megabyte, so that the server can refuse it. It
   * sends the body anyway after this long. */
  CONTINUE_MILLISECONDS = 200,
  FIRST_ERROR_STATUS = 300,
  FIRST_SIGNING_VERSION = 0x075800, /* This is 7.88. Older ones may not sign all headers. */
};

static const char CLIENT[] = "kiln.Http";

typedef struct {
  CURLM *pool;
  CURL *prototype; /* Each request starts as a copy of this handle. */
} client;

typedef struct {
  CURL *handle;
  struct curl_slist *headers;
  CURLcode result;
  kiln__buffer head, answer;
  size_t limit;
} transfer;

static size_t on_data(char *bytes, size_t size, size_t count, void *context) {
  transfer *self = context;
  if (self->answer.size + size * count > self->limit + ERROR_PAGE_MAX) return 0;
  kiln__append(&self->answer, bytes, size * count);
  return self->answer.failed ? 0 : size * count;
}

/* A status line begins another response, as after "100 Continue" or a proxy's reply. libcurl has a
 * function that lists the headers, but only from version 7.84. */
static size_t on_header(char *line, size_t size, size_t count, void *context) {
  static const char STATUS[] = "HTTP/";
  transfer *self = context;
  size *= count;
  if (size >= strlen(STATUS) && memcmp(line, STATUS, strlen(STATUS)) == 0) self->head.size = 0;
  if (self->head.size + size > HEAD_MAX) return 0;
  kiln__append(&self->head, line, size);
  return self->head.failed ? 0 : size;
}

static int close_client(lua_State *L) {
  client *self = luaL_checkudata(L, 1, CLIENT);
  curl_multi_cleanup(self->pool);
  curl_easy_cleanup(self->prototype);
  return 0;
}

/* The system's folder of certificates is turned off whenever there is a file of them. libcurl would
 * otherwise trust both, and would also parse the file again for each connection. */
static void set_authorities(CURL *prototype, const char *authorities) {
  const char *bundle = curl_version_info(CURLVERSION_NOW)->cainfo;
  if (authorities) curl_easy_setopt(prototype, CURLOPT_CAINFO, authorities);
  if (authorities || (bundle && access(bundle, R_OK) == 0))
    curl_easy_setopt(prototype, CURLOPT_CAPATH, NULL);
}

/* libcurl's defaults apply: certificates are verified, redirects are not followed, and the
 * environment may name a proxy. */
static int open_client(lua_State *L) {
  const char *token = kiln__string_field(L, 1, "token", NULL);
  const char *authorities = kiln__string_field(L, 1, "authorities", NULL);
  client *self = kiln__new_object(L, CLIENT, sizeof *self);
  self->pool = curl_multi_init();
  self->prototype = curl_easy_init();
  if (!self->pool || !self->prototype) return luaL_error(L, "libcurl cannot start");
  curl_easy_setopt(self->prototype, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(self->prototype, CURLOPT_USERAGENT, "kiln/" KILN_VERSION);
  curl_easy_setopt(self->prototype, CURLOPT_EXPECT_100_TIMEOUT_MS, (long)CONTINUE_MILLISECONDS);
  curl_easy_setopt(self->prototype, CURLOPT_WRITEFUNCTION, on_data);
  curl_easy_setopt(self->prototype, CURLOPT_HEADERFUNCTION, on_header);
  curl_easy_setopt(self->prototype, CURLOPT_USERNAME, kiln__string_field(L, 1, "user", NULL));
  curl_easy_setopt(self->prototype, CURLOPT_PASSWORD, kiln__string_field(L, 1, "password", NULL));
  curl_easy_setopt(self->prototype, CURLOPT_XOAUTH2_BEARER, token);
  if (token) curl_easy_setopt(self->prototype, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
  curl_easy_setopt(self->prototype, CURLOPT_SSLCERT, kiln__string_field(L, 1, "certificate", NULL));
  curl_easy_setopt(self->prototype, CURLOPT_SSLKEY, kiln__string_field(L, 1, "key", NULL));
  /* Without a passphrase, OpenSSL would ask at the terminal for that of an encrypted key. */
  curl_easy_setopt(self->prototype, CURLOPT_KEYPASSWD, "");
  set_authorities(self->prototype, authorities);
  return 1;
}

/* Sets the headers of the request that is on top of the stack. */
static bool set_headers(lua_State *L, transfer *item) {
  bool ok = true;
  lua_getfield(L, -1, "headers");
  for (int i = 1; ok && i <= (int)lua_objlen(L, -1); i++) {
    lua_rawgeti(L, -1, i);
    struct curl_slist *longer = curl_slist_append(item->headers, lua_tostring(L, -1));
    lua_pop(L, 1);
    ok = longer != NULL;
    if (ok) item->headers = longer;
  }
  lua_pop(L, 1);
  return ok && curl_easy_setopt(item->handle, CURLOPT_HTTPHEADER, item->headers) == CURLE_OK;
}

/* Has the request on top of the stack signed, if it asks for that. A libcurl that was built without
 * signing must fail here, because it would send the secret as a password. */
static bool set_signing(lua_State *L, CURL *handle) {
  const char *scope = kiln__string_field(L, -1, "scope", NULL);
  if (!scope) return true;
  curl_easy_setopt(handle, CURLOPT_USERNAME, kiln__string_field(L, -1, "key", NULL));
  curl_easy_setopt(handle, CURLOPT_PASSWORD, kiln__string_field(L, -1, "secret", NULL));
  return curl_easy_setopt(handle, CURLOPT_AWS_SIGV4, scope) == CURLE_OK;
}

/* Starts the request that is on top of the stack. */
static bool start_transfer(lua_State *L, client *self, transfer *item) {
  size_t size = 0;
  const char *body = kiln__string_field(L, -1, "body", &size);
  const char *method = kiln__string_field(L, -1, "method", NULL);
  const char *url = kiln__string_field(L, -1, "url", NULL);
  lua_getfield(L, -1, "limit");
  item->limit = (size_t)lua_tonumber(L, -1);
  lua_pop(L, 1);
  item->handle = curl_easy_duphandle(self->prototype);
  if (!item->handle || !method || !url) return false;
  if (!set_headers(L, item) || !set_signing(L, item->handle)) return false;
  curl_easy_setopt(item->handle, CURLOPT_URL, url);
  /* A first TLS handshake shows whether the server has HTTP/2, and so needs no more connections. */
  curl_easy_setopt(item->handle, CURLOPT_PIPEWAIT, (long)kiln__starts(url, "https:"));
  curl_easy_setopt(item->handle, CURLOPT_WRITEDATA, item);
  curl_easy_setopt(item->handle, CURLOPT_HEADERDATA, item);
  curl_easy_setopt(item->handle, CURLOPT_PRIVATE, item);
  curl_easy_setopt(item->handle, CURLOPT_CUSTOMREQUEST, method);
  curl_easy_setopt(item->handle, CURLOPT_NOBODY, (long)kiln__equal(method, "HEAD"));
  if (body) {
    curl_easy_setopt(item->handle, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)size);
    curl_easy_setopt(item->handle, CURLOPT_POSTFIELDS, body);
  }
  return curl_multi_add_handle(self->pool, item->handle) == CURLM_OK;
}

static const char *describe(CURLcode result) {
  if (result == CURLE_WRITE_ERROR) return "it sends too much";
  if (result == CURLE_SSL_CONNECT_ERROR)
    return "the TLS handshake failed; its port may have no TLS";
  return curl_easy_strerror(result);
}

/* Records how a transfer has ended. Returns why the whole exchange must fail, or NULL. A server may
 * hang up on one request and still serve the others. */
static const char *end_transfer(const CURLMsg *done) {
  void *item = NULL;
  CURLcode result = done->data.result;
  curl_easy_getinfo(done->easy_handle, CURLINFO_PRIVATE, &item);
  ((transfer *)item)->result = result;
  bool has_hung_up = result == CURLE_SEND_ERROR || result == CURLE_RECV_ERROR ||
                     result == CURLE_GOT_NOTHING || result == CURLE_PARTIAL_FILE ||
                     result == CURLE_SSL_CONNECT_ERROR || result == CURLE_HTTP2 ||
                     result == CURLE_HTTP2_STREAM;
  return result == CURLE_OK || has_hung_up ? NULL : describe(result);
}

/* Returns why the transfers did not all end, or NULL if they did. */
static const char *run_transfers(CURLM *pool, double deadline, double silence) {
  double last_activity = kiln__now();
  for (int running = 1, active = 1, queued; running;) {
    if (curl_multi_perform(pool, &running) != CURLM_OK) return "libcurl has failed";
    for (const CURLMsg *done; (done = curl_multi_info_read(pool, &queued));) {
      const char *reason = end_transfer(done);
      if (reason) return reason;
    }
    if (active) last_activity = kiln__now();
    if (running && (kiln__now() > deadline || kiln__now() - last_activity > silence))
      return "it does not answer";
    if (running) curl_multi_poll(pool, NULL, 0, TICK_MILLISECONDS, &active);
  }
  return NULL;
}

/* Stores the response in the request that is on top of the stack, and frees the transfer. */
static void finish_transfer(lua_State *L, client *self, transfer *item) {
  long status = 0;
  if (!item->handle) return;
  curl_easy_getinfo(item->handle, CURLINFO_RESPONSE_CODE, &status);
  /* A server that has refused a request need not read the rest of it. */
  bool has_failed = item->result != CURLE_OK && status < FIRST_ERROR_STATUS;
  lua_pushstring(L, has_failed ? describe(item->result) : NULL);
  lua_setfield(L, -2, "failure");
  curl_multi_remove_handle(self->pool, item->handle);
  curl_easy_cleanup(item->handle);
  curl_slist_free_all(item->headers);
  kiln__set_number(L, "status", (double)status);
  kiln__set_bytes(L, "answer", kiln__view(&item->answer));
  kiln__set_bytes(L, "head", kiln__view(&item->head));
  kiln__buffer_free(&item->answer);
  kiln__buffer_free(&item->head);
}

static int exchange(lua_State *L) {
  client *self = luaL_checkudata(L, 1, CLIENT);
  double deadline = kiln__now() + luaL_checknumber(L, 3);
  double silence = luaL_checknumber(L, 4);
  long connections = luaL_checklong(L, 5);
  curl_multi_setopt(self->pool, CURLMOPT_MAX_HOST_CONNECTIONS, connections);
  curl_multi_setopt(self->pool, CURLMOPT_MAXCONNECTS, connections);
  int count = (int)lua_objlen(L, 2);
  size_t size = (size_t)count * sizeof(transfer);
  transfer *transfers = memset(lua_newuserdata(L, size), 0, size);
  bool is_too_old = curl_version_info(CURLVERSION_NOW)->version_num < FIRST_SIGNING_VERSION;
  const char *reason = NULL;
  for (int i = 0; i < count && !reason; i++) {
    lua_rawgeti(L, 2, i + 1);
    if (is_too_old && kiln__string_field(L, -1, "scope", NULL))
      reason = "signing needs libcurl 7.88 or later, which kiln's wheel and tarball carry";
    else if (!start_transfer(L, self, &transfers[i]))
      reason = "libcurl cannot start a request";
    lua_pop(L, 1);
  }
  if (!reason) reason = run_transfers(self->pool, deadline, silence);
  for (int i = 0; i < count; i++) {
    lua_rawgeti(L, 2, i + 1);
    finish_transfer(L, self, &transfers[i]);
    lua_pop(L, 1);
  }
  lua_pushboolean(L, !reason);
  lua_pushstring(L, reason);
  return 2;
}

int luaopen_kiln_http(lua_State *L) {
  static const luaL_Reg METHODS[] = {{"exchange", exchange}, {"__gc", close_client}, {NULL, NULL}};
  if (curl_global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK)
    return luaL_error(L, "libcurl cannot start");
  kiln__define_class(L, CLIENT, METHODS);
  lua_pushcfunction(L, open_client);
  return 1;
}
