/* The courier's end of its line to the host, on descriptor 0. Sending never blocks, since a host
 * may be busy, or be sending itself. */
#include "lua/remote/remote.h"
#include "runner/client.h"

#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

enum { SOURCES_MAX = 4, WAIT_MAX_SECONDS = 1 };

static kiln__client line;
static pid_t host;
static kiln__buffer outbox;
static timer_t stall;

static void flush(void) {
  ssize_t size =
      outbox.size ? send(line.socket, outbox.at, outbox.size, MSG_NOSIGNAL | MSG_DONTWAIT) : 0;
  if (size > 0) kiln__consume(&outbox, (size_t)size);
}

static int post(lua_State *L) {
  kiln__put_bytes(&outbox, kiln__check_bytes(L, 1));
  if (outbox.failed) return luaL_error(L, "not enough memory");
  flush();
  return 0;
}

/* A fork of the host may keep the socket open after the host itself has died. */
static int receive(lua_State *L) {
  kiln__bytes message;
  kiln__reception got = kiln__client_receive(&line, luaL_checknumber(L, 1), &message);
  if (got == KILN__RECEIVED)
    kiln__push_bytes(L, message);
  else
    lua_pushnil(L);
  lua_pushboolean(L, got == KILN__LOST || (got == KILN__SILENT && getppid() != host));
  return 2;
}

static int wait_for_news(lua_State *L) {
  struct pollfd sources[SOURCES_MAX] = {{line.socket, outbox.size ? POLLIN | POLLOUT : POLLIN, 0}};
  double seconds = luaL_checknumber(L, 1);
  int count = 1;
  for (; count < lua_gettop(L) && count < SOURCES_MAX; count++)
    sources[count] = (struct pollfd){luaL_checkint(L, count + 1), POLLIN, 0};
  seconds = seconds < 0 ? 0 : seconds < WAIT_MAX_SECONDS ? seconds : WAIT_MAX_SECONDS;
  poll(sources, (nfds_t)count, (int)(seconds * 1e3 + 0.999));
  flush();
  lua_pushboolean(L, outbox.size > 0);
  return 1;
}

/* Whatever it is blocked in, the process ends after so many seconds. */
static int end_within(lua_State *L) {
  alarm((unsigned)luaL_checkint(L, 1));
  return 0;
}

/* On a thread of its own. A call on a mount that hangs yields to nothing but the process's end. */
static void give_up(union sigval unused) {
  enum { RESIGNATION = -1 };
  kiln__buffer message = {0};
  (void)unused;
  kiln__put_number(&message, RESIGNATION);
  kiln__put_text(&message, "it does not answer");
  kiln__put_bytes(&outbox, kiln__view(&message));
  kiln__write_all(line.socket, kiln__view(&outbox));
  _exit(1);
}

static int give_up_after(lua_State *L) {
  double seconds = luaL_checknumber(L, 1);
  time_t whole = (time_t)seconds;
  struct itimerspec delay = {.it_value = {whole, (long)((seconds - (double)whole) * 1e9)}};
  timer_settime(stall, 0, &delay, NULL);
  return 0;
}

const luaL_Reg kiln__LINE_FUNCTIONS[] = {
    {"give_up_after", give_up_after}, {"post", post}, {"receive", receive}, {"wait", wait_for_news},
    {"end_within", end_within},       {NULL, NULL},
};

int luaopen_kiln_courier(lua_State *L) {
  struct sigevent on_stall = {.sigev_notify = SIGEV_THREAD, .sigev_notify_function = give_up};
  if (timer_create(CLOCK_MONOTONIC, &on_stall, &stall) != 0) return luaL_error(L, "no timer");
  host = getppid();
  line = (kiln__client){.owner = getpid(), .socket = STDIN_FILENO};
  signal(SIGPIPE, SIG_IGN);
  prctl(PR_SET_NAME, "kiln-courier");
  lua_newtable(L);
  luaL_setfuncs(L, kiln__LINE_FUNCTIONS, 0);
  luaL_setfuncs(L, kiln__SEAL_FUNCTIONS, 0);
  luaL_setfuncs(L, kiln__FOLDER_FUNCTIONS, 0);
  return 1;
}
