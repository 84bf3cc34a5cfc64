/* kiln-cc runs a command through the cache. It is a LuaJIT with the core linked in, and
 * kiln.front.cc does the work. This file finds the command, and runs it bare whenever that module
 * declines, fails or crashes, so that no fault of the cache's can break a build. */
#include "base/procfs.h"
#include "cli/cc/native.h"
#include "deps/programs.h"
#include "lua/bind.h"

#include <errno.h>
#include <fcntl.h>
#include <lualib.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

enum { USAGE_STATUS = 2, CANNOT_RUN_STATUS = 126, NOT_FOUND_STATUS = 127 };

static const char NAME[] = "kiln-cc";
static const char USAGE[] =
    "usage: kiln-cc COMPILER ARGUMENT...\n\n"
    "Runs a command, or restores its result from kiln's cache. A link to\n"
    "kiln-cc that is named after a compiler runs that compiler. See\n"
    "`kiln cache stats` for what was cached, and `kiln explain` for why not.\n";
static const char START[] =
    "local program, argv = ...\n"
    "package.path = program:match '^(.*)/[^/]*/' .. '/share/lua/5.1/?.lua;' .. package.path\n"
    "require 'kiln.base.loader'\n"
    "require('kiln.front.cc').main(argv)\n";

static char **command;
static sigset_t signal_mask;

/* Ends this process, and runs the command bare if nothing else has. */
static _Noreturn void finish(void) {
  kiln__end_if_done();
  sigprocmask(SIG_SETMASK, &signal_mask, NULL);
  execvp(command[0], command);
  int error = errno;
  fprintf(stderr, "%s: cannot run %s: %s\n", NAME, command[0], strerror(error));
  _exit(error == ENOENT ? NOT_FOUND_STATUS : CANNOT_RUN_STATUS);
}

/* LMDB trusts its pages, so a damaged index can crash its reader. The next process repairs it. */
static void on_crash(int number) {
  (void)number;
  finish(); // NOLINT(bugprone-signal-handler,cert-*)
}

static void survive_crashes(void) {
  struct sigaction action = {.sa_handler = on_crash, .sa_flags = SA_RESETHAND};
  sigaction(SIGSEGV, &action, NULL);
  sigaction(SIGBUS, &action, NULL);
  sigaction(SIGABRT, &action, NULL);
  sigaction(SIGFPE, &action, NULL);
}

/* Returns the first program of this name on PATH that is no kiln-cc. A compiler finds its passes
 * from its own path, so it is run by that path and not by its name. */
static char *find_namesake(const char *name) {
  static kiln__path path;
  kiln__path folder, real;
  struct stat info;
  const char *search_path = getenv("PATH") ? getenv("PATH") : "";
  while (kiln__next_folder(&search_path, folder)) {
    kiln__join(path, folder[0] ? folder : ".", name);
    bool is_program = stat(path, &info) == 0 && S_ISREG(info.st_mode) && access(path, X_OK) == 0;
    if (is_program && realpath(path, real) && !kiln__equal(basename(real), NAME) &&
        !kiln__is_this_program(&info))
      return path;
  }
  fprintf(stderr, "%s: PATH has no %s other than a link to %s\n", NAME, name, NAME);
  exit(NOT_FOUND_STATUS);
}

static char **find_command(char **argv) {
  if (argv[0] && !kiln__equal(basename(argv[0]), NAME)) {
    argv[0] = find_namesake(basename(argv[0]));
    return argv;
  }
  const char *first = argv[0] && argv[1] ? argv[1] : "-";
  if (first[0] != '-') return argv + 1;
  bool asks_for_help = kiln__equal(first, "--help") || kiln__equal(first, "-h");
  if (kiln__equal(first, "--version")) exit(printf("%s %s\n", NAME, KILN_VERSION) < 0);
  fputs(USAGE, asks_for_help ? stdout : stderr);
  exit(asks_for_help ? EXIT_SUCCESS : USAGE_STATUS);
}

/* An outer kiln or kiln-cc is tracing this process, and will cache the result of the whole. */
static bool is_nested(void) {
  const char *depth = getenv("KILN_DEPTH");
  return depth && strtol(depth, NULL, 10) > 0;
}

/* The next file to be opened would take the place of a closed stream. */
static bool has_all_streams(void) {
  for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
    if (fcntl(fd, F_GETFD) < 0) return false;
  return true;
}

static void preload(lua_State *L, const char *name, lua_CFunction open) {
  lua_getglobal(L, "package");
  lua_getfield(L, -1, "preload");
  lua_pushcfunction(L, open);
  lua_setfield(L, -2, name);
  lua_pop(L, 2);
}

/* A hit ends before it has made much garbage, so the collector is stopped until a miss. */
static int run(lua_State *L) {
  kiln__path program;
  lua_gc(L, LUA_GCSTOP, 0);
  luaL_openlibs(L);
  preload(L, "kiln.native", luaopen_kiln_core);
  preload(L, "kiln.native.cc", kiln__open_cc);
  if (!kiln__read_link("/proc/self/exe", program)) return 0;
  if (luaL_loadbuffer(L, START, sizeof START - 1, "=kiln-cc")) return lua_error(L);
  lua_pushstring(L, program);
  lua_newtable(L);
  for (int i = 0; command[i]; i++) {
    lua_pushstring(L, command[i]);
    lua_rawseti(L, -2, i + 1);
  }
  lua_call(L, 2, 0);
  return 0;
}

int main(int argc, char **argv) {
  (void)argc;
  command = find_command(argv);
  sigprocmask(SIG_BLOCK, NULL, &signal_mask);
  lua_State *L = has_all_streams() && !is_nested() ? luaL_newstate() : NULL;
  if (!L) finish();
  survive_crashes();
  if (lua_cpcall(L, run, NULL)) fprintf(stderr, "%s: %s\n", NAME, lua_tostring(L, -1));
  lua_close(L);
  finish();
}
