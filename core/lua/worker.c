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

/* The positions of a message's words. A "run" message has these, and then the step's arguments. The
 * only field of a "wait" message is a pid. */
enum { VERB = 1, COUNT, FOLDER, HOME, STDIN_PATH, STDOUT_PATH, STDERR_PATH, FIRST_ARGUMENT };
enum { PID = COUNT + 1 };

/* The current message is a list of words, at this place on Lua's stack. */
enum { MESSAGE = 1 };

/* Returns a word of the message, or "" if the message is shorter. */
static const char *word_at(lua_State *L, int position) {
  lua_rawgeti(L, MESSAGE, position);
  const char *word = luaL_optstring(L, -1, "");
  lua_pop(L, 1);
  return word;
}

static int number_at(lua_State *L, int position) {
  return (int)strtol(word_at(L, position), NULL, 10);
}

/* Reads the next NUL-terminated word. The worker exits when the supervisor closes the socket. */
static void receive_word(lua_State *L, FILE *socket, int position) {
  char *word = NULL;
  size_t capacity = 0;
  if (getdelim(&word, &capacity, '\0', socket) < 0 || feof(socket)) exit(EXIT_SUCCESS);
  lua_pushstring(L, word);
  lua_rawseti(L, MESSAGE, position);
  free(word);
}

static void receive_message(lua_State *L, FILE *socket) {
  lua_settop(L, 0);
  lua_newtable(L);
  receive_word(L, socket, VERB);
  receive_word(L, socket, COUNT);
  int last = COUNT + number_at(L, COUNT);
  for (int position = COUNT + 1; position <= last; position++) receive_word(L, socket, position);
}

static void redirect(int stream, const char *path, int flags) {
  int fd = open(path, flags);
  if (fd < 0 || dup2(fd, stream) < 0) _exit(CANNOT_START);
  if (fd != stream) close(fd);
}

/* Gives a new fork the process group, streams, folder and variables of its step. */
static void become_step(lua_State *L) {
  setpgid(0, 0);
  redirect(STDIN_FILENO, word_at(L, STDIN_PATH), O_RDONLY);
  redirect(STDOUT_FILENO, word_at(L, STDOUT_PATH), O_WRONLY);
  redirect(STDERR_FILENO, word_at(L, STDERR_PATH), O_WRONLY);
  if (chdir(word_at(L, FOLDER)) != 0) _exit(CANNOT_START);
  setenv("HOME", word_at(L, HOME), 1);
  setenv("TMPDIR", word_at(L, HOME), 1);
}

static void push_arguments(lua_State *L) {
  int last = (int)lua_objlen(L, MESSAGE);
  lua_newtable(L);
  for (int position = FIRST_ARGUMENT; position <= last; position++) {
    lua_rawgeti(L, MESSAGE, position);
    lua_rawseti(L, -2, position - FIRST_ARGUMENT + 1);
  }
}

/* Says "ready", and then serves the supervisor. It returns only in a fork, with the list of the
 * step's arguments. If its argument is true, the fork keeps the socket for next_step. */
static int fork_for_steps(lua_State *L) {
  bool keeps_socket = lua_toboolean(L, 1);
  fflush(NULL); /* Otherwise every fork would write the buffered output again. */
  FILE *socket = fdopen(SUPERVISOR_FD, "r");
  if (!socket) exit(EXIT_SUCCESS);
  dprintf(SUPERVISOR_FD, "ready\n");
  for (;;) {
    int answer = 0;
    receive_message(L, socket);
    const char *verb = word_at(L, VERB);
    if (kiln__equal(verb, "run")) {
      answer = fork();
      if (answer == 0) break;
    } else if (kiln__equal(verb, "wait")) {
      (void)TEMP_FAILURE_RETRY(waitpid(number_at(L, PID), &answer, 0));
    }
    dprintf(SUPERVISOR_FD, "%d\n", answer);
  }
  if (keeps_socket)
    fcntl(SUPERVISOR_FD, F_SETFD, FD_CLOEXEC);
  else
    fclose(socket);
  become_step(L);
  push_arguments(L);
  return 1;
}

/* Says that a fork's step has succeeded, and returns the arguments of another. It returns nothing
 * if the fork is to exit. The pipe's writing end stays open, since the supervisor opens it late. */
static int next_step(lua_State *L) {
  static FILE *requests;
  int ends[2];
  if (!requests && pipe2(ends, O_CLOEXEC) == 0) requests = fdopen(ends[0], "r");
  if (!requests) return 0;
  fflush(NULL);
  for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; stream++) close(stream);
  dprintf(SUPERVISOR_FD, "done %d %d\n", getpid(), fileno(requests));
  receive_message(L, requests);
  if (!kiln__equal(word_at(L, VERB), "run")) return 0;
  become_step(L);
  clearerr(stdin);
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
      {"next_step", next_step},
      {"exit_step", exit_step},
      {NULL, NULL},
  };
  luaL_setfuncs(L, FUNCTIONS, 0);
}
