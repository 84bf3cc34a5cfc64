/* libcurl, as a Lua module: open(options), and :exchange(requests, seconds, silence).
 *
 * The options are `user`, `password`, `token`, `authorities` and `connections`. A request has a
 * `url`, the `limit` of its answer's size, and for a PUT a `body`. They run at once, and each gains
 * a `status` and an `answer`. The exchange gives whether it could finish in so many seconds, with
 * no longer a silence; and if not, why. */
#include "base/clock.h"
#include "lua/bind.h"

#include <curl/curl.h>
#include <unistd.h>

KILN_API int luaopen_kiln_http(lua_State *L);

enum { ERROR_PAGE_MAX = 1 << 16 };

static const char CLIENT[] = "kiln.Http";

typedef struct {
  CURLM *pool;
  CURL *pattern;
  struct curl_slist *headers;
} client;

typedef struct {
  CURL *handle;
  kiln__buffer answer;
  size_t limit;
} transfer;

/* Valid while the table is. */
static const char *field_of(lua_State *L, int table, const char *name, size_t *size) {
  lua_getfield(L, table, name);
  const char *text = lua_type(L, -1) == LUA_TSTRING ? lua_tolstring(L, -1, size) : NULL;
  lua_pop(L, 1);
  return text;
}

static size_t take_in(char *bytes, size_t size, size_t count, void *context) {
  transfer *self = context;
  if (self->answer.size + size * count > self->limit + ERROR_PAGE_MAX) return 0;
  kiln__append(&self->answer, bytes, size * count);
  return self->answer.failed ? 0 : size * count;
}

static int close_client(lua_State *L) {
  client *self = luaL_checkudata(L, 1, CLIENT);
  curl_multi_cleanup(self->pool);
  curl_easy_cleanup(self->pattern);
  curl_slist_free_all(self->headers);
  return 0;
}

/* libcurl would trust the system's folder of certificates as well as any file. And while it has
 * that folder, it parses the file anew for each connection. */
static void trust(CURL *pattern, const char *authorities) {
  const char *bundle = curl_version_info(CURLVERSION_NOW)->cainfo;
  if (authorities) curl_easy_setopt(pattern, CURLOPT_CAINFO, authorities);
  if (authorities || (bundle && access(bundle, R_OK) == 0))
    curl_easy_setopt(pattern, CURLOPT_CAPATH, NULL);
}

/* As is libcurl's way, certificates are verified, redirects are not followed, and the environment
 * may name a proxy. */
static int open_client(lua_State *L) {
  const char *token = field_of(L, 1, "token", NULL),
             *authorities = field_of(L, 1, "authorities", NULL);
  lua_getfield(L, 1, "connections");
  long connections = (long)lua_tointeger(L, -1);
  client *self = kiln__new_object(L, CLIENT, sizeof *self);
  self->headers = curl_slist_append(NULL, "Content-Type: application/octet-stream");
  if (!(self->pool = curl_multi_init()) || !(self->pattern = curl_easy_init()) || !self->headers ||
      !curl_slist_append(self->headers, "Expect:"))
    return luaL_error(L, "libcurl cannot start");
  curl_multi_setopt(self->pool, CURLMOPT_MAX_HOST_CONNECTIONS, connections);
  curl_multi_setopt(self->pool, CURLMOPT_MAXCONNECTS, connections);
  curl_easy_setopt(self->pattern, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(self->pattern, CURLOPT_USERAGENT, "kiln/" KILN_VERSION);
  curl_easy_setopt(self->pattern, CURLOPT_HTTPHEADER, self->headers);
  curl_easy_setopt(self->pattern, CURLOPT_WRITEFUNCTION, take_in);
  curl_easy_setopt(self->pattern, CURLOPT_USERNAME, field_of(L, 1, "user", NULL));
  curl_easy_setopt(self->pattern, CURLOPT_PASSWORD, field_of(L, 1, "password", NULL));
  curl_easy_setopt(self->pattern, CURLOPT_XOAUTH2_BEARER, token);
  if (token) curl_easy_setopt(self->pattern, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
  trust(self->pattern, authorities);
  return 1;
}

/* For the request on top of the stack. */
static bool start(lua_State *L, client *self, transfer *each) {
  size_t size = 0;
  const char *body = field_of(L, -1, "body", &size);
  lua_getfield(L, -1, "limit");
  each->limit = (size_t)lua_tonumber(L, -1);
  lua_pop(L, 1);
  if (!(each->handle = curl_easy_duphandle(self->pattern))) return false;
  curl_easy_setopt(each->handle, CURLOPT_URL, field_of(L, -1, "url", NULL));
  curl_easy_setopt(each->handle, CURLOPT_WRITEDATA, each);
  if (body) {
    curl_easy_setopt(each->handle, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)size);
    curl_easy_setopt(each->handle, CURLOPT_POSTFIELDS, body);
    curl_easy_setopt(each->handle, CURLOPT_CUSTOMREQUEST, "PUT");
  }
  return curl_multi_add_handle(self->pool, each->handle) == CURLM_OK;
}

/* Returns why they did not all finish, or NULL. */
static const char *run(CURLM *pool, double deadline, double silence) {
  double heard = kiln__now();
  for (int running = 1, active = 1, queued; running;) {
    if (curl_multi_perform(pool, &running) != CURLM_OK) return "libcurl has failed";
    for (const CURLMsg *news; (news = curl_multi_info_read(pool, &queued));) {
      CURLcode result = news->data.result;
      if (result != CURLE_OK)
        return result == CURLE_WRITE_ERROR ? "it sends too much" : curl_easy_strerror(result);
    }
    if (active) heard = kiln__now();
    if (running && (kiln__now() > deadline || kiln__now() - heard > silence))
      return "it does not answer";
    if (running) curl_multi_poll(pool, NULL, 0, 50, &active);
  }
  return NULL;
}

static void conclude(lua_State *L, client *self, transfer *each) {
  long status = 0;
  if (!each->handle) return;
  curl_easy_getinfo(each->handle, CURLINFO_RESPONSE_CODE, &status);
  curl_multi_remove_handle(self->pool, each->handle);
  curl_easy_cleanup(each->handle);
  kiln__set_number(L, "status", (double)status);
  kiln__set_bytes(L, "answer", kiln__view(&each->answer));
  kiln__buffer_free(&each->answer);
}

static int exchange(lua_State *L) {
  client *self = luaL_checkudata(L, 1, CLIENT);
  double deadline = kiln__now() + luaL_checknumber(L, 3), silence = luaL_checknumber(L, 4);
  int count = (int)lua_objlen(L, 2);
  size_t size = (size_t)count * sizeof(transfer);
  transfer *transfers = memset(lua_newuserdata(L, size), 0, size);
  const char *reason = NULL;
  for (int i = 0; i < count && !reason; i++) {
    lua_rawgeti(L, 2, i + 1);
    reason = start(L, self, &transfers[i]) ? NULL : "libcurl cannot start a request";
    lua_pop(L, 1);
  }
  if (!reason) reason = run(self->pool, deadline, silence);
  for (int i = 0; i < count; i++) {
    lua_rawgeti(L, 2, i + 1);
    conclude(L, self, &transfers[i]);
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
