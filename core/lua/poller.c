/* A poller is one descriptor that stands for all that Lua's event loop waits for, so that a host
 * can do the waiting in a loop of its own. It is an epoll instance over a timerfd and the loop's
 * sources. lua/kiln/async/polling.lua drives it. */
#include "lua/bind.h"

#include <errno.h>
#include <math.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <unistd.h>

static const char POLLER[] = "kiln.Poller";

enum { EVENTS_MAX = 16, SECONDS_MAX = 86400 };

typedef struct {
  int epoll;
  int timer;
} poller;

static int close_poller(lua_State *L) {
  poller *self = luaL_checkudata(L, 1, POLLER);
  if (self->epoll >= 0) close(self->epoll);
  if (self->timer >= 0) close(self->timer);
  *self = (poller){-1, -1};
  return 0;
}

static int open_poller(lua_State *L) {
  poller *self = kiln__new_object(L, POLLER, sizeof *self);
  *self = (poller){kiln__lift(epoll_create1(EPOLL_CLOEXEC)), -1};
  if (self->epoll >= 0) self->timer = kiln__lift(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC));
  struct epoll_event event = {.events = EPOLLIN};
  bool ok = self->timer >= 0 && epoll_ctl(self->epoll, EPOLL_CTL_ADD, self->timer, &event) == 0;
  return ok ? 1 : kiln__push_result(L, false);
}

static int get_descriptor(lua_State *L) {
  const poller *self = luaL_checkudata(L, 1, POLLER);
  lua_pushinteger(L, self->epoll);
  return 1;
}

/* Setting a timer also makes it unreadable until it is due. An absolute time that has passed is due
 * at once, and a time of zero is never due. */
static bool set_timer(const poller *self, double seconds) {
  struct itimerspec due = {0};
  if (seconds <= 0) {
    due.it_value.tv_nsec = 1;
    return timerfd_settime(self->timer, TFD_TIMER_ABSTIME, &due, NULL) == 0;
  }
  if (isfinite(seconds)) {
    int64_t nanoseconds = (int64_t)((seconds < SECONDS_MAX ? seconds : SECONDS_MAX) * 1e9) + 1;
    due.it_value.tv_sec = nanoseconds / 1000000000;
    due.it_value.tv_nsec = nanoseconds % 1000000000;
  }
  return timerfd_settime(self->timer, 0, &due, NULL) == 0;
}

/* A source is watched for one event only. It could not be removed once its descriptor has been
 * closed, and would stay readable for as long as a fork of the host had a copy. */
static bool watch_once(const poller *self, int source) {
  struct epoll_event event = {.events = EPOLLIN | EPOLLONESHOT};
  if (epoll_ctl(self->epoll, EPOLL_CTL_MOD, source, &event) == 0) return true;
  return errno == ENOENT && epoll_ctl(self->epoll, EPOLL_CTL_ADD, source, &event) == 0;
}

/* Takes a number of seconds and any number of descriptors. */
static int arm(lua_State *L) {
  const poller *self = luaL_checkudata(L, 1, POLLER);
  struct epoll_event old[EVENTS_MAX];
  while (epoll_wait(self->epoll, old, EVENTS_MAX, 0) == EVENTS_MAX) continue;
  bool ok = set_timer(self, luaL_checknumber(L, 2));
  for (int i = 3; ok && i <= lua_gettop(L); i++) ok = watch_once(self, luaL_checkint(L, i));
  return kiln__push_result(L, ok);
}

void kiln__bind_poller(lua_State *L) {
  static const luaL_Reg METHODS[] = {
      {"descriptor", get_descriptor},
      {"arm", arm},
      {"__gc", close_poller},
      {NULL, NULL},
  };
  kiln__define_class(L, POLLER, METHODS);
  lua_pushcfunction(L, open_poller);
  lua_setfield(L, -2, "open_poller");
}
