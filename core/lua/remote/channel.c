/* The remote helper's end of its socket to the host, which is descriptor 0. Sending never blocks,
 * because the host may be busy, or may itself be blocked in sending. */
#include "base/named_fields.h"
#include "lua/remote/remote.h"
#include "runner/client.h"

#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

enum { SOURCES_MAX = 4 };

static kiln__client channel;
static pid_t host;
static kiln__buffer outbox; /* the framed messages that the socket had no room for */
static timer_t stall_timer;

static void flush(void) {
  if (!outbox.size) return;
  ssize_t size = send(channel.socket, outbox.at, outbox.size, MSG_NOSIGNAL | MSG_DONTWAIT);
  if (size > 0) kiln__consume(&outbox, (size_t)size);
}

static int post(lua_State *L) {
  kiln__put_bytes(&outbox, kiln__check_bytes(L, 1));
  if (outbox.failed) return luaL_error(L, "not enough memory");
  flush();
  return 0;
}

/* The parent is checked because a fork of the host may keep the socket open after the host dies. */
static int receive(lua_State *L) {
  kiln__bytes message;
  kiln__reception got = kiln__client_receive(&channel, luaL_checknumber(L, 1), &message);
  if (got == KILN__RECEIVED)
    kiln__push_bytes(L, message);
  else
    lua_pushnil(L);
  lua_pushboolean(L, got == KILN__LOST || (got == KILN__NO_MESSAGE && getppid() != host));
  return 2;
}

static int wait_for_events(lua_State *L) {
  struct pollfd sources[SOURCES_MAX] = {
      {channel.socket, outbox.size ? POLLIN | POLLOUT : POLLIN, 0}};
  int count = 1;
  for (; count < lua_gettop(L) && count < SOURCES_MAX; count++)
    sources[count] = (struct pollfd){luaL_checkint(L, count + 1), POLLIN, 0};
  poll(sources, (nfds_t)count, kiln__poll_timeout(luaL_checknumber(L, 1)));
  flush();
  lua_pushboolean(L, outbox.size > 0);
  return 1;
}

/* SIGALRM ends the process, whatever it is blocked in. */
static int end_within(lua_State *L) {
  alarm((unsigned)luaL_checkint(L, 1));
  return 0;
}

/* Sends the host a fatal error, and exits. It runs on a thread of its own, because a system call on
 * a hung mount cannot be interrupted by anything but the end of the process. */
static void give_up(union sigval unused) {
  kiln__buffer message = {0};
  (void)unused;
  size_t start = kiln__open_message(&message);
  kiln__put_text(kiln__put_field(&message, "kind"), "fatal");
  kiln__put_text(kiln__put_field(&message, "text"), "it does not answer");
  kiln__close_list(&message, start);
  kiln__put_bytes(&outbox, kiln__view(&message));
  kiln__write_all(channel.socket, kiln__view(&outbox));
  _exit(EXIT_FAILURE);
}

static int give_up_after(lua_State *L) {
  double seconds = luaL_checknumber(L, 1);
  time_t whole = (time_t)seconds;
  struct itimerspec delay = {.it_value = {whole, (long)((seconds - (double)whole) * 1e9)}};
  timer_settime(stall_timer, 0, &delay, NULL);
  return 0;
}

int luaopen_kiln_remote(lua_State *L) {
  static const luaL_Reg FUNCTIONS[] = {
      {"post", post},
      {"receive", receive},
      {"wait", wait_for_events},
      {"end_within", end_within},
      {"give_up_after", give_up_after},
      {NULL, NULL},
  };
  struct sigevent on_stall = {.sigev_notify = SIGEV_THREAD, .sigev_notify_function = give_up};
  if (timer_create(CLOCK_MONOTONIC, &on_stall, &stall_timer) != 0) return luaL_error(L, "no timer");
  host = getppid();
  channel = (kiln__client){.owner = getpid(), .socket = STDIN_FILENO};
  signal(SIGPIPE, SIG_IGN);
  prctl(PR_SET_NAME, "kiln-remote");
  lua_newtable(L);
  luaL_setfuncs(L, FUNCTIONS, 0);
  luaL_setfuncs(L, kiln__CRYPTO_FUNCTIONS, 0);
  luaL_setfuncs(L, kiln__FOLDER_FUNCTIONS, 0);
  luaL_setfuncs(L, kiln__SOCKET_FUNCTIONS, 0);
  return 1;
}
