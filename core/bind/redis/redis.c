/* hiredis, as a Lua module: connect(host, port, seconds), and :exchange(commands, seconds, bytes).
 * That pipelines lists of words, and gives a list of replies: a string, a number, false for none,
 * or { error = text }. Either gives nil and the reason if it fails. */
#include "base/clock.h"
#include "bind/bind.h"

#include <errno.h>
#include <fcntl.h>
#include <hiredis.h>
#include <poll.h>
#include <unistd.h>

KILN_API int luaopen_kiln_redis(lua_State *L);

enum { WORDS_MAX = 8 };

static const char CONNECTION[] = "kiln.Redis";

static int refuse(lua_State *L, const char *reason) {
  lua_pushnil(L);
  lua_pushstring(L, reason);
  return 2;
}

static int disconnect(lua_State *L) {
  redisContext **self = luaL_checkudata(L, 1, CONNECTION);
  redisFree(*self);
  *self = NULL;
  return 0;
}

/* Its parameters differ between hiredis's releases. */
static void *refuse_array(void) {
  return NULL;
}

static int connect_to(lua_State *L) {
  const char *host = luaL_checkstring(L, 1);
  int port = luaL_checkint(L, 2);
  double seconds = luaL_checknumber(L, 3);
  struct timeval patience = {(time_t)seconds,
                             (suseconds_t)((seconds - (double)(time_t)seconds) * 1e6)};
  redisContext **self = kiln__new_object(L, CONNECTION, sizeof(redisContext *));
  if (!(*self = redisConnectWithTimeout(host, port, patience)))
    return refuse(L, "not enough memory");
  if ((*self)->err) return refuse(L, (*self)->errstr);
  /* From here on it is polled, so that one deadline covers a reply however slowly it drips. */
  (*self)->flags &= ~REDIS_BLOCK;
  /* No reply that is wanted is an array, and hiredis would allocate for any length that one claims.
   */
  static redisReplyObjectFunctions no_arrays;
  no_arrays = *(*self)->reader->fn;
  no_arrays.createArray = (__typeof__(no_arrays.createArray))(void (*)(void))refuse_array;
  (*self)->reader->fn = &no_arrays;
  fcntl((*self)->fd, F_SETFL, O_NONBLOCK);
  return 1;
}

static void append_command(lua_State *L, redisContext *context) {
  const char *words[WORDS_MAX];
  size_t sizes[WORDS_MAX];
  int count = (int)lua_objlen(L, -1);
  luaL_argcheck(L, count <= WORDS_MAX, 2, "a command has too many words");
  for (int i = 0; i < count; i++) {
    lua_rawgeti(L, -1 - i, i + 1);
    words[i] = luaL_checklstring(L, -1, &sizes[i]);
  }
  redisAppendCommandArgv(context, count, words, sizes);
  lua_pop(L, count + 1);
}

static void push_reply(lua_State *L, const redisReply *reply) {
  if (reply->type == REDIS_REPLY_INTEGER) {
    lua_pushnumber(L, (double)reply->integer);
  } else if (reply->type == REDIS_REPLY_STRING || reply->type == REDIS_REPLY_STATUS) {
    lua_pushlstring(L, reply->str, reply->len);
  } else if (reply->type == REDIS_REPLY_NIL) {
    lua_pushboolean(L, false);
  } else {
    lua_newtable(L);
    kiln__set_bytes(L, "error", kiln__text(reply->type == REDIS_REPLY_ERROR ? reply->str : "junk"));
  }
}

/* Read here rather than by hiredis, which would take any amount. */
static const char *take_in(redisContext *context, double *allowance) {
  char chunk[1 << 16];
  ssize_t size = read(context->fd, chunk, sizeof chunk);
  if (size < 0) return errno == EAGAIN || errno == EINTR ? NULL : strerror(errno);
  if (size == 0) return "it has closed the connection";
  *allowance -= (double)size;
  if (*allowance < 0) return "it sends too much";
  return redisReaderFeed(context->reader, chunk, (size_t)size) == REDIS_OK ? NULL : "it sends junk";
}

/* Sends and receives whatever can be by the deadline. Returns why it cannot go on, or NULL. */
static const char *transfer(redisContext *context, int *is_sent, double deadline,
                            double *allowance) {
  struct pollfd socket = {context->fd, *is_sent ? POLLIN : POLLIN | POLLOUT, 0};
  double left = deadline - kiln__now();
  if (left <= 0 || poll(&socket, 1, (int)(left < 1e6 ? left * 1e3 : 1e9) + 1) == 0)
    return "it does not answer";
  if (socket.revents & ~POLLOUT) return take_in(context, allowance);
  return redisBufferWrite(context, is_sent) == REDIS_OK ? NULL : context->errstr;
}

static int exchange(lua_State *L) {
  redisContext *context = *(redisContext **)luaL_checkudata(L, 1, CONNECTION);
  double deadline = kiln__now() + luaL_checknumber(L, 3), allowance = luaL_checknumber(L, 4);
  int count = (int)lua_objlen(L, 2), is_sent = 0;
  luaL_argcheck(L, context, 1, "it is closed");
  for (int i = 1; i <= count; i++) {
    lua_rawgeti(L, 2, i);
    append_command(L, context);
  }
  lua_createtable(L, count, 0);
  for (int got = 0; got < count;) {
    void *reply = NULL;
    if (redisGetReplyFromReader(context, &reply) != REDIS_OK) return refuse(L, "it sends junk");
    const char *reason = reply ? NULL : transfer(context, &is_sent, deadline, &allowance);
    if (reason) return refuse(L, reason);
    if (!reply) continue;
    push_reply(L, reply);
    freeReplyObject(reply);
    lua_rawseti(L, -2, ++got);
  }
  return 1;
}

int luaopen_kiln_redis(lua_State *L) {
  static const luaL_Reg METHODS[] = {
      {"exchange", exchange}, {"close", disconnect}, {"__gc", disconnect}, {NULL, NULL}};
  kiln__define_class(L, CONNECTION, METHODS);
  lua_pushcfunction(L, connect_to);
  return 1;
}
