/* What the process of an autotuning trial (lua/kiln/tune/trial_process.lua) needs of the system, to
 * run candidates that may hang, crash, print without end or overwrite their inputs. */
#include "lua/bind.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <unistd.h>

static const double ALARM_SECONDS_MAX = 0x1p30;

static int set_alarm(lua_State *L) {
  double seconds = luaL_checknumber(L, 1);
  if (seconds > ALARM_SECONDS_MAX) seconds = ALARM_SECONDS_MAX;
  time_t whole = (time_t)seconds;
  struct itimerval timer = {.it_value = {whole, (suseconds_t)((seconds - (double)whole) * 1e6)}};
  return kiln__push_result(L, setitimer(ITIMER_REAL, &timer, NULL) == 0);
}

static int disable_core_dumps(lua_State *L) {
  return kiln__push_result(L, setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}) == 0);
}

static int discard_stdout(lua_State *L) {
  return kiln__push_result(L, freopen("/dev/null", "w", stdout) != NULL);
}

static int map_read_only(lua_State *L) {
  size_t size = (size_t)luaL_checknumber(L, 2);
  int fd = open(luaL_checkstring(L, 1), O_RDONLY | O_CLOEXEC);
  if (fd < 0) return kiln__push_result(L, false);
  void *start = mmap(NULL, size, PROT_READ, MAP_PRIVATE, fd, 0);
  close(fd);
  if (start == MAP_FAILED) return kiln__push_result(L, false);
  lua_pushlightuserdata(L, start);
  return 1;
}

void kiln__bind_trial(lua_State *L) {
  static const luaL_Reg FUNCTIONS[] = {
      {"set_alarm", set_alarm},
      {"disable_core_dumps", disable_core_dumps},
      {"discard_stdout", discard_stdout},
      {"map_read_only", map_read_only},
      {NULL, NULL},
  };
  luaL_setfuncs(L, FUNCTIONS, 0);
}
