/* A Lua module over hiredis that pipelines commands, for the redis:// remote cache. hiredis only
 * connects, formats and parses. This file does the I/O, to bound both its time and its size.
 *
 *   connection = connect(host, port, seconds)
 *   replies = connection:exchange(commands, limits)
 *
 * A command is a list of words. A reply is a string, a number, false for nil, or { error = text }.
 * The limits are `seconds` in all, seconds of `silence`, and `bytes` received. Both functions
 * return nil and a reason if they fail. */
#include "base/clock.h"
#include "lua/bind.h"

#include <errno.h>
#include <fcntl.h>
#include <hiredis.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

KILN_API int luaopen_kiln_redis(lua_State *L);

enum { WORDS_MAX = 8 };

static const char CONNECTION[] = "kiln.Redis";

/* An exchange that is under way. */
typedef struct {
  redisContext *context;
  kiln__bytes unsent;
  double deadline, silence, bytes_left;
} pipeline;

static int fail(lua_State *L, const char *reason) {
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

/* This replaces hiredis's createArray, whose parameters differ between releases. */
static void *reject_array(void) {
  return NULL;
}

static int connect_to(lua_State *L) {
  const char *host = luaL_checkstring(L, 1);
  int port = luaL_checkint(L, 2);
  double seconds = luaL_checknumber(L, 3);
  struct timeval timeout = {(time_t)seconds,
                            (suseconds_t)((seconds - (double)(time_t)seconds) * 1e6)};
  redisContext **self = kiln__new_object(L, CONNECTION, sizeof(redisContext *));
  *self = redisConnectWithTimeout(host, port, timeout);
  if (!*self) return fail(L, "not enough memory");
  if ((*self)->err) return fail(L, (*self)->errstr);
  /* kiln expects no arrays, and hiredis would allocate whatever length a server claims for one. */
  static redisReplyObjectFunctions no_arrays;
  no_arrays = *(*self)->reader->fn;
  no_arrays.createArray = (__typeof__(no_arrays.createArray))(void (*)(void))reject_array;
  (*self)->reader->fn = &no_arrays;
  /* The socket is polled, so that one deadline covers a reply however slowly it arrives. */
  fcntl((*self)->fd, F_SETFL, O_NONBLOCK);
  return 1;
}

/* Pops a command, and appends it in the Redis protocol. */
static void append_command(lua_State *L, kiln__buffer *commands) {
  const char *words[WORDS_MAX];
  size_t sizes[WORDS_MAX];
  int count = (int)lua_objlen(L, -1);
  luaL_argcheck(L, count <= WORDS_MAX, 2, "a command has too many words");
  for (int i = 0; i < count; i++) {
    lua_rawgeti(L, -1 - i, i + 1);
    words[i] = luaL_checklstring(L, -1, &sizes[i]);
  }
  char *command = NULL;
  long long size = redisFormatCommandArgv(&command, count, words, sizes);
  if (size > 0) kiln__append(commands, command, (size_t)size);
  commands->failed |= size <= 0;
  redisFreeCommand(command);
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

/* hiredis is not left to read, as it would accept any amount. Returns a reason to fail, or NULL. */
static const char *receive_some(pipeline *self) {
  char chunk[1 << 16];
  ssize_t size = read(self->context->fd, chunk, sizeof chunk);
  if (size < 0) return errno == EAGAIN || errno == EINTR ? NULL : strerror(errno);
  if (size == 0) return "it has closed the connection";
  self->bytes_left -= (double)size;
  if (self->bytes_left < 0) return "it sends too much";
  bool ok = redisReaderFeed(self->context->reader, chunk, (size_t)size) == REDIS_OK;
  return ok ? NULL : "it sends junk";
}

/* hiredis is not left to write, as it would move all the unsent bytes after each partial write. */
static const char *send_some(pipeline *self) {
  ssize_t size = send(self->context->fd, self->unsent.at, self->unsent.size, MSG_NOSIGNAL);
  if (size < 0) return errno == EAGAIN || errno == EINTR ? NULL : strerror(errno);
  self->unsent = (kiln__bytes){self->unsent.at + size, self->unsent.size - (size_t)size};
  return NULL;
}

/* Waits for the socket, and then sends or receives once. Returns a reason to fail, or NULL. */
static const char *transfer(pipeline *self) {
  struct pollfd socket = {self->context->fd, self->unsent.size ? POLLIN | POLLOUT : POLLIN, 0};
  double left = self->deadline - kiln__now();
  if (left > self->silence) left = self->silence;
  if (left <= 0 || poll(&socket, 1, (int)(left * 1e3) + 1) == 0) return "it does not answer";
  return socket.revents & ~POLLOUT ? receive_some(self) : send_some(self);
}

/* Fills the table on top of the stack with `count` replies. Returns a reason to fail, or NULL. */
static const char *collect_replies(lua_State *L, pipeline *self, int count) {
  for (int got = 0; got < count;) {
    void *reply = NULL;
    if (redisGetReplyFromReader(self->context, &reply) != REDIS_OK) return "it sends junk";
    if (!reply) {
      const char *reason = transfer(self);
      if (reason) return reason;
      continue;
    }
    push_reply(L, reply);
    freeReplyObject(reply);
    got++;
    lua_rawseti(L, -2, got);
  }
  /* A real server cannot have answered commands that were not yet sent. */
  return self->unsent.size ? "it sends junk" : NULL;
}

static double limit_of(lua_State *L, const char *name) {
  lua_getfield(L, 3, name);
  double limit = luaL_checknumber(L, -1);
  lua_pop(L, 1);
  return limit;
}

static int exchange(lua_State *L) {
  pipeline self = {.context = *(redisContext **)luaL_checkudata(L, 1, CONNECTION),
                   .silence = limit_of(L, "silence"),
                   .bytes_left = limit_of(L, "bytes")};
  double seconds = limit_of(L, "seconds");
  int count = (int)lua_objlen(L, 2);
  kiln__buffer commands = {0};
  luaL_argcheck(L, self.context, 1, "it is closed");
  for (int i = 1; i <= count; i++) {
    lua_rawgeti(L, 2, i);
    append_command(L, &commands);
  }
  self.unsent = kiln__view(&commands);
  self.deadline = kiln__now() + seconds;
  lua_createtable(L, count, 0);
  const char *reason = commands.failed ? "not enough memory" : collect_replies(L, &self, count);
  kiln__buffer_free(&commands);
  return reason ? fail(L, reason) : 1;
}

int luaopen_kiln_redis(lua_State *L) {
  static const luaL_Reg METHODS[] = {
      {"exchange", exchange}, {"close", disconnect}, {"__gc", disconnect}, {NULL, NULL}};
  kiln__define_class(L, CONNECTION, METHODS);
  lua_pushcfunction(L, connect_to);
  return 1;
}
