/* The worker's side of the warm-worker protocol (runner/worker/worker.h), for workers that are
 * written in Lua. lua/kiln/engine/worker.lua builds kiln.worker on it. */
#include "lua/bind.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SUPERVISOR_FD = 3, CANNOT_START = 127 };

/* Where the parts of a message lie on Lua's stack. A "run" message has these fields and then the
 * step's arguments. The only field of a "wait" message is a pid. */
enum { VERB = 1, COUNT, FOLDER, HOME, STDIN_PATH, STDOUT_PATH, STDERR_PATH, FIRST_ARGUMENT };
enum { PID = COUNT + 1 };

/* Pushes the next NUL-terminated word. The worker exits when the supervisor closes the socket. */
static void push_word(lua_State *L, FILE *socket) {
  char *word = NULL;
  size_t capacity = 0;
  luaL_checkstack(L, 1, "a step has too many arguments");
  if (getdelim(&word, &capacity, '\0', socket) < 0 || feof(socket)) exit(EXIT_SUCCESS);
  lua_pushstring(L, word);
  free(word);
}

/* Replaces the stack with the parts of the next message. */
static void receive_message(lua_State *L, FILE *socket) {
  lua_settop(L, 0);
  push_word(L, socket);
  push_word(L, socket);
  for (lua_Integer left = lua_tointeger(L, COUNT); left > 0; left--) push_word(L, socket);
}

static void redirect(int stream, const char *path, int flags) {
  int fd = open(path, flags);
  if (fd < 0 || dup2(fd, stream) < 0) _exit(CANNOT_START);
  if (fd != stream) close(fd);
}

/* Gives a new fork the process group, streams, folder and variables of its step. */
static void become_step(lua_State *L) {
  setpgid(0, 0);
  redirect(STDIN_FILENO, luaL_checkstring(L, STDIN_PATH), O_RDONLY);
  redirect(STDOUT_FILENO, luaL_checkstring(L, STDOUT_PATH), O_WRONLY);
  redirect(STDERR_FILENO, luaL_checkstring(L, STDERR_PATH), O_WRONLY);
  if (chdir(luaL_checkstring(L, FOLDER)) != 0) _exit(CANNOT_START);
  setenv("HOME", luaL_checkstring(L, HOME), 1);
  setenv("TMPDIR", luaL_checkstring(L, HOME), 1);
}

static void push_arguments(lua_State *L) {
  int last = lua_gettop(L);
  luaL_checkstack(L, 2, "a step has too many arguments");
  lua_newtable(L);
  for (int i = FIRST_ARGUMENT; i <= last; i++) {
    lua_pushvalue(L, i);
    lua_rawseti(L, -2, i - FIRST_ARGUMENT + 1);
  }
}

/* Says "ready", and then serves the supervisor. It returns only in a fork, with the list of the
 * step's arguments. */
static int fork_for_steps(lua_State *L) {
  fflush(NULL); /* Otherwise every fork would write the buffered output again. */
  FILE *socket = fdopen(SUPERVISOR_FD, "r");
  if (!socket) exit(EXIT_SUCCESS);
  dprintf(SUPERVISOR_FD, "ready\n");
  for (;;) {
    int answer = 0;
    receive_message(L, socket);
    const char *verb = lua_tostring(L, VERB);
    if (kiln__equal(verb, "run")) {
      answer = fork();
      if (answer == 0) break;
    } else if (kiln__equal(verb, "wait")) {
      (void)TEMP_FAILURE_RETRY(waitpid((pid_t)lua_tointeger(L, PID), &answer, 0));
    }
    dprintf(SUPERVISOR_FD, "%d\n", answer);
  }
  fclose(socket);
  become_step(L);
  push_arguments(L);
  return 1;
}

/* Flushes the streams and exits. A fork must not run the worker's exit handlers. */
static int exit_step(lua_State *L) {
  fflush(NULL);
  _exit(luaL_checkint(L, 1));
}

void kiln__bind_worker(lua_State *L) {
  static const luaL_Reg FUNCTIONS[] = {
      {"fork_for_steps", fork_for_steps},
      {"exit_step", exit_step},
      {NULL, NULL},
  };
  luaL_setfuncs(L, FUNCTIONS, 0);
}
