/* TCP sockets that never block, for the stores that speak their own protocol. Lua decides what to
 * wait for and for how long, so it can talk to many servers at once. lua/kiln/remote/native.lua
 * documents the functions. */
#include "lua/remote/remote.h"
#include "runner/client.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

static const char SOCKET[] = "kiln.Socket";

static int descriptor_of(lua_State *L) {
  return *(int *)luaL_checkudata(L, 1, SOCKET);
}

static int close_socket(lua_State *L) {
  int *descriptor = luaL_checkudata(L, 1, SOCKET);
  if (*descriptor >= 0) close(*descriptor);
  *descriptor = -1;
  return 0;
}

static int push_descriptor(lua_State *L) {
  lua_pushinteger(L, descriptor_of(L));
  return 1;
}

static int is_connected(lua_State *L) {
  int error = 0;
  socklen_t size = sizeof error;
  if (getsockopt(descriptor_of(L), SOL_SOCKET, SO_ERROR, &error, &size) == 0) errno = error;
  return kiln__push_result(L, errno == 0);
}

static int send_some(lua_State *L) {
  kiln__bytes bytes = kiln__check_bytes(L, 2);
  size_t start = (size_t)luaL_checknumber(L, 3);
  luaL_argcheck(L, start < bytes.size, 3, "nothing is left to send");
  ssize_t size = send(descriptor_of(L), bytes.at + start, bytes.size - start, MSG_NOSIGNAL);
  if (size < 0 && errno != EAGAIN) return kiln__push_result(L, false);
  lua_pushnumber(L, size < 0 ? 0 : (double)size);
  return 1;
}

static int receive_some(lua_State *L) {
  char chunk[1 << 16];
  ssize_t size = read(descriptor_of(L), chunk, sizeof chunk);
  if (size == 0) return 0;
  if (size < 0 && errno != EAGAIN) return kiln__push_result(L, false);
  lua_pushlstring(L, chunk, size < 0 ? 0 : (size_t)size);
  return 1;
}

static int resolve(lua_State *L) {
  struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
  struct addrinfo *found = NULL;
  int failure = getaddrinfo(luaL_checkstring(L, 1), luaL_checkstring(L, 2), &hints, &found);
  if (failure) {
    lua_pushnil(L);
    lua_pushstring(L, gai_strerror(failure));
    return 2;
  }
  lua_newtable(L);
  int count = 0;
  for (const struct addrinfo *each = found; each; each = each->ai_next) {
    lua_pushlstring(L, (const char *)each->ai_addr, each->ai_addrlen);
    lua_rawseti(L, -2, ++count);
  }
  freeaddrinfo(found);
  return 1;
}

static int start_connecting(lua_State *L) {
  static const luaL_Reg METHODS[] = {
      {"descriptor", push_descriptor},
      {"is_connected", is_connected},
      {"send", send_some},
      {"receive", receive_some},
      {"close", close_socket},
      {"__gc", close_socket},
      {NULL, NULL},
  };
  kiln__bytes bytes = kiln__check_bytes(L, 1);
  struct sockaddr_storage address = {0};
  luaL_argcheck(L, bytes.size <= sizeof address, 1, "it is not an address");
  memcpy(&address, bytes.at, bytes.size);
  kiln__define_class(L, SOCKET, METHODS);
  int *descriptor = kiln__new_object(L, SOCKET, sizeof *descriptor);
  *descriptor = socket(address.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (*descriptor < 0) return kiln__push_result(L, false);
  int yes = 1;
  setsockopt(*descriptor, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes);
  bool ok = connect(*descriptor, (struct sockaddr *)&address, (socklen_t)bytes.size) == 0;
  return ok || errno == EINPROGRESS ? 1 : kiln__push_result(L, false);
}

static int poll_sockets(lua_State *L) {
  size_t count = lua_objlen(L, 1);
  int timeout = kiln__poll_timeout(luaL_checknumber(L, 2));
  struct pollfd *sockets = lua_newuserdata(L, count * sizeof *sockets);
  for (int i = 0; i < (int)count; i++) {
    lua_rawgeti(L, 1, i + 1);
    lua_getfield(L, -1, "descriptor");
    lua_getfield(L, -2, "is_sending");
    short events = lua_toboolean(L, -1) ? POLLIN | POLLOUT : POLLIN;
    sockets[i] = (struct pollfd){(int)lua_tointeger(L, -2), events, 0};
    lua_pop(L, 3);
  }
  poll(sockets, count, timeout);
  lua_createtable(L, (int)count, 0);
  for (int i = 0; i < (int)count; i++) {
    lua_pushboolean(L, sockets[i].revents);
    lua_rawseti(L, -2, i + 1);
  }
  return 1;
}

const luaL_Reg kiln__SOCKET_FUNCTIONS[] = {
    {"resolve", resolve},
    {"connect", start_connecting},
    {"poll", poll_sockets},
    {NULL, NULL},
};
